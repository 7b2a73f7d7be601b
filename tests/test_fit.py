"""fit_run on each kind of data, and the runs that it stores."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lbi_nb.data.domains import array_domain, join_domains
from lbi_nb.data.harm import digit_domains
from lbi_nb.data.reading import load_domain
from lbi_nb.data.splits import k_shot
from lbi_nb.data.storage import InputError
from lbi_nb.fit.fitting import fit_run
from lbi_nb.fit.runs import TABLES, load_run

NAMES = np.array(["ant", "bee", "cow", "dog"])
FORMAT1 = Path(__file__).parent / "format1" / "runs"


def clusters(n, seed, name="source", classes=3, wrong=0):
    """Embeddings of well-separated classes, of which the first `wrong` are labelled as the next class."""
    y = np.arange(n) % classes
    x = np.random.default_rng(seed).normal(size=(n, 24)) + 5 * np.eye(24)[y]
    return array_domain(x, NAMES[(y + (np.arange(n) < wrong)) % classes], name)


def reviews(n, seed):
    rng, moods = np.random.default_rng(seed), {"good": "fine great lovely superb", "bad": "awful dull poor broken"}
    labels, filler = np.resize(list(moods), n), [f"word{number}" for number in range(300)]
    texts = [" ".join(["=it", *rng.choice(moods[label].split(), 3), *rng.choice(filler, 6)]) for label in labels]
    return pd.DataFrame({"body": texts, "mood": labels})


def houses(n, seed):
    rng = np.random.default_rng(seed)
    area, town = rng.uniform(40, 200, n), rng.choice(["Ayr", "Ely"], n)
    price = 3 * area + 80 * (town == "Ely") + rng.normal(0, 10, n)
    return pd.DataFrame({"area": area, "town": town, "weight": rng.random(n), "price": price})


def stored(run, folder):
    """`run` after it is saved and loaded, which must change nothing."""
    run.save(folder)
    again = load_run(folder)
    assert again.metrics == run.metrics and again.classes == run.classes
    for name in ("weights", "predictions", "held_out", "duplicates"):
        pd.testing.assert_frame_equal(getattr(again, name), getattr(run, name), check_dtype=False, atol=1e-5)
    assert all(len(getattr(again, name)) == len(getattr(run, name)) for name in TABLES)
    return again


def test_wrong_labels_get_a_reason_and_a_correction(tmp_path):
    run = stored(fit_run(clusters(300, 0, wrong=30), clusters(15, 1, "mine")), tmp_path)
    wrong, sound = run.weights[:30], run.weights[30:]
    assert not wrong.keep.any() and sound.keep.mean() > 0.97
    assert set(wrong.reason) == {"wrong label"} and list(wrong.suggested) == list(NAMES[np.arange(30) % 3])
    cleaned, corrections = (pd.read_csv(tmp_path / name) for name in ("cleaned.csv", "corrections.csv"))
    assert list(cleaned.label) == list(run.weights.label[run.weights.keep])
    assert list(corrections.label[:30]) == list(wrong.suggested) and not set(cleaned.path) & set(corrections.path)


@pytest.mark.parametrize("labels", [0, 3])
def test_with_nothing_to_test_on_the_run_says_so(tmp_path, labels):
    pool, target = clusters(60, 2, "pool"), clusters(labels, 1, "mine") if labels else None
    run = stored(fit_run(clusters(150, 0), target, unlabelled=pool), tmp_path)
    assert run.metrics["verdict"] == "No accuracy could be measured." and "accuracy" not in run.metrics
    assert list(run.predictions.label) == list(pool.table.label)


def test_a_test_set_needs_no_target():
    metrics = fit_run(clusters(150, 0), test=clusters(30, 1, "test")).metrics
    assert metrics["outcome"] == "no_target" and metrics["accuracy"] == {"all_source": 1, "lbi": 1}


def test_the_pool_and_the_user_decide_the_classes_and_the_test_data_never():
    source, target, test = clusters(200, 0, classes=4), clusters(8, 1, "mine", 2), clusters(40, 2, "test", 4)
    run = fit_run(source, target, test)
    assert run.classes == ["ant", "bee"] and run.metrics["accuracy"]["lbi"] == 0.5
    assert any("cow, dog" in note for note in run.metrics["notes"])
    assert fit_run(source, target, test, classes=["Dog"]).classes == ["ant", "bee", "dog"]
    assert fit_run(source, target, test, unlabelled=clusters(90, 3, "pool")).classes == ["ant", "bee", "cow"]


def test_test_rows_in_the_pool_teach_nothing_but_are_labelled():
    source, target, pool, test = (clusters(n, seed, f"part{seed}") for seed, n in enumerate([150, 6, 30, 30]))
    apart = fit_run(source, target, test, unlabelled=pool)
    mixed = fit_run(source, target, test, unlabelled=join_domains([pool, test]))
    np.testing.assert_allclose(mixed.probabilities(test), apart.probabilities(test), atol=1e-5)
    assert len(mixed.predictions) == 60 and not mixed.questions.item.isin(test.table.item).any()


def test_bursts_do_not_flatter_cross_validation():
    """The labels are random, so only a leak between the shots of a burst can beat chance."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(60, 64)), NAMES[np.arange(60) % 3]
    target = array_domain(x.repeat(3, 0) + rng.normal(0, 0.01, (180, 64)), labels.repeat(3), "mine")
    run = fit_run(array_domain(x + rng.normal(0, 0.01, x.shape), labels), target)
    assert max(run.metrics["accuracy"].values()) < 0.55
    assert run.duplicates.groupby("group").size().tolist() == [4] * 60


def test_text(tmp_path):
    source, mine, pool = reviews(200, 0), reviews(10, 1), reviews(40, 2)
    source.loc[:9, "mood"] = ["bad", "good"] * 5
    target = pd.concat([mine, pool.assign(mood=None)], ignore_index=True)
    run = stored(fit_run(source, target, label="mood", text="body", arch="words"), tmp_path)
    assert run.weights.keep[:10].sum() <= 1 and list(run.source.cells.text) == list(source.body)
    for predicted in (run.predictions, run.predict(pool), run.predict(list(pool.body))):
        assert list(predicted.label) == list(pool.mood)
    assert list(load_domain(tmp_path / "cleaned.csv").cells.text) == list(source.body[run.weights.keep])


def test_regression_on_a_table(tmp_path):
    source, mine, fresh = houses(300, 0), houses(20, 1), houses(50, 2)
    true = source.price[:15].copy()
    source.loc[:14, "price"] += 400
    with pytest.raises(InputError, match="--task regression"):
        fit_run(source, mine, label="price")
    run = stored(fit_run(source, mine, fresh, label="price", task="regression", unlabelled=houses(9, 3)), tmp_path)
    assert run.metrics["rmse"]["lbi"] < 12 and not run.weights.keep[:15].any()  # the noise alone is 10
    np.testing.assert_allclose(run.weights.suggested[:15].astype(float), true, atol=60)
    np.testing.assert_allclose(run.predict(fresh[["town", "weight", "area"]]).label, run.held_out.predicted, rtol=1e-4)
    kept = source[run.weights.keep].drop(columns="price").reset_index(drop=True)
    pd.testing.assert_frame_equal(load_domain(tmp_path / "cleaned.csv").cells, kept, check_dtype=False)


def test_a_column_that_gives_the_label_away_is_named():
    table = houses(120, 0).assign(label=lambda rows: np.where(rows.weight > 0.5, "heavy", "light"))
    assert any("'weight' gives the label away" in note for note in fit_run(table[20:], table[:20]).metrics["notes"])


@pytest.mark.parametrize("target", ["digits", "other classes", None])
def test_a_network_takes_a_pool_and_any_target(target):
    source, mine = (k_shot(domain[domain.table.label < "3"], 30)[0] for domain in digit_domains())
    shots, pool = k_shot(mine, 4)
    names = {"digits": "{}", "other classes": "digit {}", None: "{}"}[target]
    shots = shots.relabel(shots.table.label.map(names.format)) if target else None
    run = fit_run(source, shots, arch="small_cnn", unlabelled=pool, epochs=4, gamma=0.5)
    assert run.metrics["path"] == "three-level" and ("accuracy" in run.metrics) == bool(target)
    assert (run.predictions.label == pool.table.label.map(names.format)).mean() > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": "off"}, "frozen=False"),
        ({"frozen": False}, "fit these frozen"),
        ({"task": "ranking"}, "classification or regression"),
        ({"task": "regression"}, "needs numbers"),
        ({"classes": ["eel"]}, "'eel'"),
        ({"target": array_domain(np.eye(24)[:2], ["x", "y"])}, "--full"),
        ({"unlabelled": np.ones((3, 5))}, "same kind"),
    ],
)
def test_a_mistake_is_refused_before_any_work(monkeypatch, options, message):
    monkeypatch.delattr("lbi_nb.fit.fitting.fit_vectoriser")
    with pytest.raises(InputError, match=message):
        fit_run(**{"source": clusters(30, 0), "target": clusters(6, 1)} | options)


@pytest.mark.parametrize("name", ["embeddings", "small_cnn", "images"])
def test_a_run_of_format_1_opens_whole_and_predicts_the_same(name, tmp_path):
    folder = FORMAT1 / name
    run, expected = load_run(folder), pd.read_csv(folder / "expected.csv", dtype={"label": str})
    files = sorted(folder.glob("new/*/*.png"))
    for items in [folder / "new", [Image.open(file) for file in files]] if files else [folder / "new.npz"]:
        predicted = stored(run, tmp_path / "again").predict(items)
        assert list(predicted.label) == list(expected.label)
        np.testing.assert_allclose(predicted.probability, expected.probability, atol=2e-3 if files else 1e-5)
        shutil.rmtree(tmp_path / "again")
    np.testing.assert_allclose(run.weights.weight, pd.read_csv(folder / "weights.csv").weight)
    assert run.history.shape[1] == len(run.weights) and run.metrics["outcome"] == "unclear"
    assert set(run.metrics) >= set(fit_run(clusters(30, 0), clusters(6, 1)).metrics)
