"""Stored results still come out of today's code. If one does not, raise its `method_version` and run it again."""

from pathlib import Path

import pytest

from lbi_nb.experiments.multisource import best_svms, comparison_cell, tuning_cell
from lbi_nb.experiments.runner import grid, load_results, run_grid

RESULTS = Path(__file__).parents[1] / "results"


def check_rerun(name, work, cells, folder, **context):
    stored = run_grid(work, cells, RESULTS / name, budget=0)
    assert set(stored.status) == {"done"}
    fresh = run_grid(work, cells, folder / name, context={"data": folder, **context})
    for now, then in zip(fresh.accuracy, stored.accuracy, strict=True):
        assert now == pytest.approx(then, abs=1)  # two of 200 test rows, for another machine's rounding


def test_tuning_cells(tmp_path):
    cells = grid(task="synthetic/tuning", seed=0, svm=["C=0.1", "C=10, balanced, no intercept"])
    check_rerun("multisource_tuning.jsonl", tuning_cell, cells, tmp_path)


def test_comparison_cells(tmp_path):
    tuned = best_svms(load_results(RESULTS / "multisource_tuning.jsonl"))
    cells = grid(condition=["spoiled", "10%"], task="synthetic/case1", seed=range(2))
    check_rerun("multisource.jsonl", comparison_cell, cells, tmp_path, tuned=tuned)
