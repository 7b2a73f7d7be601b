"""The frozen fit on awkward problems, and what may not change its result."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from lbi_nb.evidence.asking import ask_order
from lbi_nb.evidence.space import take
from lbi_nb.evidence.transfer import Problem, fit_frozen, held_out_predictions


def clusters(y, seed, shift=0.0, columns=24):
    centres = 1.2 * np.random.default_rng(99).normal(size=(8, columns))
    return {"features": np.random.default_rng(seed).normal(centres[y] + shift).astype(np.float32)}


def shifted(pool_y, shots=2, classes=4):
    source_y, target_y = np.arange(50 * classes) % classes, np.arange(shots * classes) % classes
    own = clusters(target_y, 1, 0.7), target_y, clusters(pool_y, 2, 0.7)
    return Problem(clusters(source_y, 0), source_y, 0 * source_y, *own, classes)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    sizes=st.tuples(st.sampled_from([1, 2, 7, 60]), st.sampled_from([0, 1, 2, 9]), st.sampled_from([0, 1, 30])),
    classes=st.sampled_from([None, 2, 5]),
    form=st.sampled_from(["features", "columns", "words", "constant"]),
    columns=st.sampled_from([1, 3, 300]),
    ignored=st.booleans(),
)
def test_any_problem_gives_finite_predictions_and_distinct_questions(sizes, classes, form, columns, ignored):
    rng = np.random.default_rng(sum(sizes))
    x = (rng.normal(size=(sum(sizes), columns)) * (form != "constant")).astype(np.float32)
    blocks = {form: sparse.csr_array(x * (x > 0)) if form == "words" else x}
    y = rng.integers(classes, size=len(x)) if classes else rng.normal(size=len(x))
    rows = np.split(np.arange(len(x)), np.cumsum(sizes)[:2])
    source, target, pool = (take(blocks, part) for part in rows)
    pinned = np.zeros(sizes[0]) if ignored else None
    problem = Problem(source, y[rows[0]], rows[0] % 2, target, y[rows[1]], pool, classes, pinned=pinned)
    fitted = fit_frozen(problem)
    assert np.isfinite(fitted.head(blocks)).all()
    assert sorted(ask_order(problem, fitted, 99)) == list(range(sizes[2]))
    assert np.array_equal(held_out_predictions(problem, test=blocks)["lbi"], fitted.head.predict(blocks)) or not classes


def test_the_units_of_the_features_change_nothing():
    problem = shifted(np.arange(80) % 4)
    parts = {part: {"features": 1e3 * getattr(problem, part)["features"] - 5} for part in ("source", "target", "pool")}
    np.testing.assert_allclose(fit_frozen(replace(problem, **parts)).pool_y, fit_frozen(problem).pool_y, atol=0.02)


def test_a_held_out_label_does_not_reach_its_own_prediction():
    problem = shifted(np.arange(80) % 4, shots=6)
    folds = np.arange(24) // 4 % 3
    other = replace(problem, target_y=np.where(folds == 0, np.roll(problem.target_y, 1), problem.target_y))
    first, second = (held_out_predictions(given, folds) for given in (problem, other))
    assert all(np.array_equal(first[name][folds == 0], second[name][folds == 0]) for name in first)


def test_target_only_learns_no_label_of_the_source():
    problem, test = shifted(np.arange(80) % 4), clusters(np.arange(200) % 4, 3, 0.7)
    reversed_source = replace(problem, source_y=3 - problem.source_y)
    first, second = (held_out_predictions(given, test=test) for given in (problem, reversed_source))
    assert np.array_equal(first["target_only"], second["target_only"])
    assert not np.array_equal(first["all_source"], second["all_source"])


@pytest.mark.parametrize("shots", [0, 2])
@pytest.mark.parametrize("counts", [(190, 10), (100, 46, 22, 10)])
def test_a_lopsided_pool_is_not_evened_out(counts, shots):
    pool_y = np.repeat(np.arange(len(counts)), counts)
    fitted = fit_frozen(shifted(pool_y, shots, len(counts)))
    assert (fitted.head.classes[fitted.pool_y.argmax(1)] == pool_y).mean() > 0.95


def test_with_no_label_the_pool_still_rules_out_classes():
    assert shifted(np.arange(150) % 5, shots=0, classes=7).classes.tolist() == [0, 1, 2, 3, 4]
