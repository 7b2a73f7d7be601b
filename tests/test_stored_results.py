"""Stored results still come out of today's code. If one does not, raise its `method_version` and run it again."""

from pathlib import Path

import pytest

from lbi_nb.experiments import amsat
from lbi_nb.experiments.multisource import GRIDS, best_svms
from lbi_nb.experiments.runner import load_results, run_grid

RESULTS = Path(__file__).parents[1] / "results"


@pytest.mark.parametrize("name", [*GRIDS, "amsat"])
def test_no_stored_cell_is_stale_or_missing(name):
    work, cells = GRIDS.get(name, (amsat.amsat_cell, amsat.CELLS))
    assert set(run_grid(work, cells, RESULTS / f"{name}.jsonl", budget=0).status) == {"done"}


@pytest.mark.parametrize("name", ["multisource_tuning", "multisource", "multisource_peerpool"])
def test_cells_on_generated_data_run_again_alike(name, tmp_path):
    (work, cells), context = GRIDS[name], {"data": tmp_path}
    if name == "multisource":
        context["tuned"] = best_svms(load_results(RESULTS / "multisource_tuning.jsonl"))
    cells = [cell for cell in cells if cell["task"] in ("synthetic/case1", "synthetic/tuning") and cell["seed"] == 0]
    stored = run_grid(work, cells, RESULTS / f"{name}.jsonl", budget=0)
    fresh = run_grid(work, cells, tmp_path / "fresh.jsonl", context=context)
    assert len(cells) >= 6
    for now, then in zip(fresh.accuracy, stored.accuracy, strict=True):
        assert now == pytest.approx(then, abs=1)  # two of 200 test rows, for another machine's rounding
