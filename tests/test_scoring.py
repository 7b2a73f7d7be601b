"""`score_source` and `Audit`: what is kept, what is ignored and why, and what input is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_diabetes, make_circles

from lbi_nb.data.storage import InputError
from lbi_nb.evidence import scoring
from lbi_nb.evidence.scoring import CANNOT_TELL, NO_CLASS, WRONG_CLASS, WRONG_LABEL, WRONG_SOURCE, Audit, score_source
from lbi_nb.evidence.space import project
from lbi_nb.experiments.harmful import measure, our_scores, spoiled_task
from lbi_nb.experiments.ignoring import ignoring_results

CENTRES = np.random.default_rng(0).normal(size=(12, 24))


def domain(n, seed, classes=6, gap=0.0, spread=1.0):
    """Gaussian classes. With a `gap`, the domain is shifted and each of its classes moves as well."""
    rng, y = np.random.default_rng(seed), np.arange(n) % classes
    centres = CENTRES + gap * (rng.normal(size=CENTRES.shape) + 3 * rng.normal(size=24))
    return centres[y] + spread * rng.normal(size=(n, 24)), y


def spoil(y, share, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(len(y)) < share, rng.integers(y.max() + 1, size=len(y)), y)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["wide gap", "one against the rest", "weak features", "classes missing", "rare class"])
def test_a_clean_source_is_kept(kind, seed):
    spread = 4.0 if kind == "weak features" else 1.0
    (x, y), (target_x, target_y) = domain(900, seed, spread=spread), domain(18, seed + 10, gap=0.7, spread=spread)
    if kind == "one against the rest":
        y, target_y = y == 0, target_y == 0
    rows = {"classes missing": y > 1, "rare class": (y > 0) | (np.arange(900) < 120)}.get(kind, slice(None))
    ignored = ~score_source(x[rows], y[rows], target_x, target_y).keep
    assert ignored.mean() <= (0.05 if kind == "weak features" else 0.02)
    assert ignored.groupby(y[rows]).mean().max() <= (0.1 if kind == "weak features" else 0.05)


def test_a_curved_border_is_not_an_error():
    assert score_source(*make_circles(800, noise=0.1, factor=0.5, random_state=0)).keep.mean() > 0.98


@pytest.mark.parametrize("classes", [2, 3, 12])
@pytest.mark.parametrize("spread", [0.05, 1.0])
def test_random_labels_are_found_and_corrected(classes, spread):
    x, truth = domain(600, 0, classes, spread=spread)
    y = spoil(truth, 0.4)
    table = score_source(x, y)
    assert table.keep[y == truth].mean() > 0.97 and (table.reason[y != truth] == WRONG_LABEL).mean() > 0.93
    assert (np.where(table.suggested.isna(), y, table.suggested) == truth).mean() > 0.96


def test_one_error_in_a_small_source():
    x, y = domain(36, 0, 3, spread=0.3)
    assert list(score_source(x, np.r_[1, y[1:]]).keep) == [False] + [True] * 35


@pytest.mark.parametrize("renamed, swaps", [([1, 0, 2], [(0, 1), (1, 0)]), ([0, 1, 1], [(1, 2)])])
def test_mislabelled_classes_are_reported_once(renamed, swaps):
    x, truth = domain(600, 0)
    y = np.array([*renamed, 3, 4, 5])[truth]
    table = score_source(x, y, *domain(30, 1, gap=0.3))
    assert table.attrs["swaps"] == [("source", *swap) for swap in swaps]
    assert ((table.reason == WRONG_CLASS) == (y != truth)).mean() > 0.98


@pytest.mark.parametrize("seed", range(5))
def test_a_shuffled_source_is_ignored_at_one_label_a_class(seed):
    x, y = domain(400, seed)
    table = score_source(x, np.random.default_rng(seed).permutation(y), *domain(6, 9, gap=0.7))
    assert set(table.reason) == {WRONG_SOURCE} and table.suggested.isna().all()


def test_features_that_tell_nothing_condemn_nothing():
    x, y = domain(1200, 0, spread=1e3)
    for target in ((), (x[600:], y[600:])):
        table = score_source(x[:600], y[:600], *target)
        assert table.keep.all() and set(table.reason) == {CANNOT_TELL}
    assert not Audit(np.zeros((600, 3)), y[:600], n_classes=6).score().telling


def test_a_class_unlike_the_targets_is_kept_and_marked():
    x, y = domain(600, 0)
    x[y == 0] += CENTRES[10] - CENTRES[0]
    table = score_source(x, y, *domain(60, 1))
    assert table.keep.mean() > 0.98 and ((table.reason == CANNOT_TELL) == (y == 0)).mean() > 0.97


def test_sources_of_one_class_each_are_kept():
    x, y = domain(300, 0, 3)
    assert score_source(x, y, *domain(9, 1, 3, gap=0.5), sources=y).keep.all()


def test_items_of_no_class():
    x, y = domain(900, 0)
    x[:250] = CENTRES[11] + np.random.default_rng(1).normal(size=(250, 24))
    assert ((score_source(x, y).reason == NO_CLASS) == (np.arange(900) < 250)).mean() > 0.97


def test_sources_outvote_one_and_tie_with_one():
    x, truth = map(np.concatenate, zip(*(domain(180, seed, gap=0.2) for seed in range(3)), strict=True))
    names = np.repeat(["a", "b", "c"], 180)
    y = np.where(names == "c", np.array([1, 0, 2, 3, 4, 5])[truth], truth)
    assert score_source(x, y, sources=names).attrs["swaps"] == [("c", 0, 1), ("c", 1, 0)]
    tied = score_source(x[180:], y[180:], sources=names[180:])
    assert tied.keep.mean() > 0.99 and ((tied.reason == CANNOT_TELL) == (y[180:] < 2)).mean() > 0.98


def test_the_target_outranks_sources_and_names_that_agree():
    (x, y), (target_x, truth) = domain(600, 0), domain(60, 1, gap=0.2)
    names, (x, target_x) = x @ CENTRES[:6].T, project(x, target_x)
    audit = Audit(x, y, np.arange(600) // 200, name_scores=names, n_classes=6)
    scores = audit.score(target_x, np.array([1, 0, 2, 3, 4, 5])[truth])
    assert ((scores.weight < 0.5) == (y < 2)).mean() > 0.98 and scores.a.mean() > 0.98


def test_names_count_only_if_they_tell():
    raw, truth = domain(600, 0, 12)
    (x,), y = project(raw), np.r_[1, 0, 2:12][truth]
    assert len(Audit(x, y, name_scores=raw @ CENTRES.T, n_classes=12).score().swaps) == 2
    for seed in range(5):
        meaningless = raw @ np.random.default_rng(seed).normal(size=(24, 12))
        assert not Audit(x, truth, name_scores=meaningless, n_classes=12).score().swaps


def test_classes_that_the_target_lacks_are_judged_by_their_peers():
    x, truth = domain(600, 0)
    y = spoil(truth, 0.2)
    assert (score_source(x, y, *domain(12, 1, classes=3)).keep == (y == truth))[y > 2].mean() > 0.97


def test_doubtful_target_labels_are_listed():
    target_x, target_y = domain(60, 1, gap=0.2, spread=0.5)
    target_y[7] = 4
    assert score_source(*domain(600, 0), target_x, target_y).attrs["doubtful_target"] == [7]


def test_row_order_changes_nothing(monkeypatch):
    monkeypatch.setattr(scoring, "HAND", 1100)
    x, y = domain(3000, 0, spread=2.5)
    y, target, order = spoil(y, 0.3), domain(18, 1, gap=0.5), np.random.default_rng(0).permutation(3000)
    first, second = score_source(x, y, *target), score_source(x[order], y[order], *target)
    assert (first.keep.to_numpy()[order] != second.keep).mean() < 0.003 < 0.15 < (~first.keep).mean()


def test_pinned_weights_stand():
    x, y = domain(300, 0)
    pinned, y = np.r_[0, 1, 0.3, np.full(297, np.nan)], np.r_[0, 5, y[2:]]
    scores = Audit(project(x)[0], y, pinned=pinned, n_classes=6).score()
    assert list(scores.weight[:3]) == [0, 1, 0.3] and set(scores.reason[:3]) == {""} and scores.suggested[1] == -1
    assert not Audit(project(x)[0], y, pinned=np.zeros(300), n_classes=6).score(project(x)[0], y).weight.any()


def test_regression():
    x, y = load_diabetes(return_X_y=True)

    def scored(values):
        return score_source(x[:380], values, x[380:], y[380:], task="regression")

    assert scored(y[:380]).keep.mean() > 0.98
    table = scored(np.r_[10 * y[:20], y[20:380]])
    assert not table.keep[:20].any() and table.keep[20:].mean() > 0.97
    assert abs(table.suggested[:20] - y[:20]).mean() < 60 and table.suggested[table.keep].isna().all()
    for useless in (-y[:380], np.random.default_rng(0).permutation(y[:380])):
        assert set(scored(useless).reason) == {WRONG_SOURCE}


def test_every_form_of_input_gives_the_same_answer():
    (x, y), (target_x, target_y) = domain(300, 0), domain(12, 1)
    y, words = spoil(y, 0.2), np.array(list("abcdef"))
    expected = score_source(x, y, target_x, target_y)
    frame = pd.DataFrame(x, index=np.arange(300) + 7)
    forms = [
        (torch.tensor(x, requires_grad=True).view(300, 4, 6), torch.tensor(y), torch.tensor(target_x), target_y),
        (x.tolist(), words[y].tolist(), target_x.tolist(), words[target_y].tolist()),
        (sparse.csr_matrix(x), y[:, None], sparse.coo_array(target_x), target_y.astype(float)),
        (frame, pd.Series(words[y], dtype="category"), pd.DataFrame(target_x).iloc[:, ::-1], words[target_y]),
    ]
    for form in forms:
        table = score_source(*form)
        np.testing.assert_allclose(table.weight, expected.weight, atol=0.02)
    assert table.index.equals(frame.index)
    assert list(table.suggested.dropna()) == [words[label] for label in expected.suggested.dropna()]


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("seed", range(12))
def test_tiny_and_degenerate_inputs(task, seed):
    rng = np.random.default_rng(seed)
    (n, m), width, classes = rng.choice([1, 2, 3, 7, 40], 2), rng.choice([1, 2, 50]), rng.choice([1, 2, 9])
    x, y = rng.integers(rng.choice([1, 2, 99]), size=(n + m, width)), rng.integers(classes, size=n + m)
    y[-1] = y[0]
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        table = score_source(x[:n], y[:n], x[n:], y[n:], sources=rng.integers(3, size=n), unlabelled_x=x, task=task)
    assert len(table) == n and table.weight.between(0, 1).all() and (table.reason[~table.keep] != "").all()


X, Y = domain(60, 0)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"source_y": Y[1:]}, "one entry for each of the 60 rows"),
        ({"source_y": ["a", None] * 30}, "missing in row 1"),
        ({"source_y": X[:, 0]}, "task='regression'"),
        ({"source_y": ["a"] * 60, "task": "regression"}, "finite numbers"),
        ({"source_x": np.where(X > 2, np.nan, X)}, "NaN"),
        ({"source_x": ["a text"] * 60}, "must hold numbers"),
        ({"source_x": X[:0], "source_y": Y[:0]}, "empty"),
        ({"target_x": X}, "both"),
        ({"target_x": X[:, 1:], "target_y": Y}, "24 columns"),
        ({"target_x": X, "target_y": Y.astype(str)}, "share no label"),
        ({"source_x": pd.DataFrame(X), "unlabelled_x": pd.DataFrame(X[:, 1:])}, "only one has 23"),
        ({"task": "ranking"}, "'classification' or 'regression'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        score_source(**{"source_x": X, "source_y": Y} | change)


def test_stored_figures_come_from_todays_audit():
    stored = ignoring_results("constants", "", Path(__file__).parents[1] / "results", budget=0)
    rows = stored[(stored.dataset == "digits") & (stored.method == "defaults")]
    assert len(rows) == 5 and set(rows.status) == {"done"}
    for row in rows.itertuples():
        task = spoiled_task(Path(), "digits", "digits", row.harm, row.seed, shots=6)
        assert measure(task, our_scores(task.problem))["ignored"] == pytest.approx(row.ignored, abs=0.5)


def test_scoring_imports_nothing_heavy():
    code = "import sys, lbi_nb.evidence.scoring; assert not {'torch', 'sklearn', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
