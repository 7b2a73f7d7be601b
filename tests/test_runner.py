"""The runner under crashes, budgets and real executors."""

import os
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbi_nb.data.storage import InputError
from lbi_nb.experiments.runner import grid, load_results, local_workers, run_grid


def square(x):
    return {"square": np.int64(x) ** 2}


def check_executor(executor, path):
    def invert(x, offset):  # a local function travels whole, as one from a notebook does
        return {"inverse": 1 / x + offset, "process": os.getpid()}

    results = run_grid(invert, grid(x=[1, 0, 2, 4]), path, executor, context={"offset": 10})
    assert results.status.tolist() == ["done", "failed", "done", "done"]
    assert results.inverse.dropna().tolist() == [11, 10.5, 10.25]
    assert "ZeroDivisionError" in results.error[1]
    assert os.getpid() not in set(results.process)
    assert sorted(load_results(path).x) == [1, 2, 4]
    late = run_grid(invert, grid(x=[1, 5]), path, executor, budget=0, context={"offset": 10})
    assert late.status.tolist() == ["done", "not run"]


def test_local_workers(tmp_path):
    with local_workers(2) as executor:
        check_executor(executor, tmp_path / "results.jsonl")


def test_dask_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(local_directory=tmp_path, **options) as cluster, cluster.get_client() as client:
        check_executor(client, tmp_path / "client.jsonl")
        check_executor(client.get_executor(), tmp_path / "executor.jsonl")


def test_workers_share_one_gpu(tmp_path):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with local_workers(2) as executor:
        results = run_grid(lambda n: {"sum": torch.ones(n).cuda().sum()}, grid(n=[1, 2]), tmp_path / "r", executor)
    assert results["sum"].tolist() == [1, 2]
    assert results.hardware.str.contains(torch.cuda.get_device_name(), regex=False).all()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
def test_kill_loses_only_the_running_cell(tmp_path):
    script = """
import os, signal, sys
from lbi_nb.experiments.runner import grid, run_grid
run_grid(lambda x: os.kill(os.getpid(), signal.SIGKILL) if x == 3 else {"square": x * x}, grid(x=range(5)), sys.argv[1])
"""
    path = tmp_path / "results.jsonl"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert load_results(path).x.tolist() == [0, 1, 2]
    assert run_grid(square, grid(x=range(5)), path).square.tolist() == [0, 1, 4, 9, 16]
    assert len(path.read_text().splitlines()) == 5


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(share=st.floats(0, 1))
def test_a_file_cut_anywhere_resumes(tmp_path_factory, share):
    path = tmp_path_factory.mktemp("cut") / "results.jsonl"
    run_grid(square, grid(x=range(3)), path)
    os.truncate(path, int(share * path.stat().st_size))
    run_grid(square, grid(x=range(4)), path)
    assert sorted(load_results(path).square) == [0, 1, 4, 9]


def test_a_budget_keeps_the_running_cell_and_starts_no_other(tmp_path):
    clock = [0.0]

    def one_minute(x):
        clock[0] += 60
        return square(x)

    with patch("time.time", lambda: clock[0]):
        results = run_grid(one_minute, grid(x=range(4)), tmp_path / "results.jsonl", budget=90)
    assert results.status.tolist() == ["done", "done", "not run", "not run"]


def test_ctrl_c_stops_the_grid_and_keeps_what_is_done(tmp_path):
    def interrupted(x):
        if x == 1:
            raise KeyboardInterrupt
        return square(x)

    with pytest.raises(KeyboardInterrupt):
        run_grid(interrupted, grid(x=range(3)), tmp_path / "results.jsonl")
    assert load_results(tmp_path / "results.jsonl").x.tolist() == [0]


def test_a_result_names_its_machine_but_not_its_context(tmp_path):
    path = tmp_path / "results.jsonl"
    row = run_grid(lambda x, data: square(x), grid(x=2), path, context={"data": tmp_path}).iloc[0]
    assert f"numpy {np.__version__}" in row.versions and row.hardware
    assert tmp_path.name not in path.read_text()


@pytest.mark.parametrize(
    ("text", "cause"), [("method,accuracy\n", "Line 1"), ('{"format_version":99,"cell":{}}\n', "format version 99")]
)
def test_another_file_is_left_alone(tmp_path, text, cause):
    (path := tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        run_grid(square, grid(x=1), path)
    assert path.read_text() == text
