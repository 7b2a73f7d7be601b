"""A fit that is killed, a disk that fills, and a cache that is shared."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import blobs, colour_folders

from lbi_nb.all import embed, load_domain, load_run
from lbi_nb.cli import main
from lbi_nb.ignoring.finetune import Resumable

FIT = [
    "fit",
    "source.npz",
    "--target",
    "target.npz",
    "--test",
    "test.npz",
    "--arch",
    "small_cnn",
    "--epochs",
    "3",
    "--out",
]
KILLED_INSIDE_THE_SECOND_CHECKPOINT = """
import os, sys
from lbi_nb.cli import main
from lbi_nb.ignoring.callback import LearnByIgnoring
from lbi_nb.ignoring.finetune import Resumable

def save_or_die(callback, path, save=LearnByIgnoring.save_state):
    if path.name.startswith("2."):
        os.kill(os.getpid(), 9)
    save(callback, path)

Resumable.every, LearnByIgnoring.save_state = 0, save_or_die
main(sys.argv[1:])
"""


def contents(folder):
    """The files of a run, less those that hold the folder's own name."""
    return {
        file.name: file.read_bytes()
        for file in Path(folder).iterdir()
        if file.name not in ("report.html", "metrics.json")
    }


@pytest.fixture
def unbroken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (x, y, _) in {"source": blobs(100, 0, 0.3), "target": blobs(20, 1), "test": blobs(40, 2)}.items():
        np.savez(name, features=x.view(-1, 2, 2, 2), labels=y)
    assert main([*FIT, "unbroken"]) == 0
    return contents("unbroken")


def test_a_killed_fit_resumes_and_ends_as_an_unbroken_one(unbroken, monkeypatch):
    killed = subprocess.run([sys.executable, "-c", KILLED_INSIDE_THE_SECOND_CHECKPOINT, *FIT, "run"])
    assert killed.returncode == -signal.SIGKILL
    epochs = []
    monkeypatch.setattr(Resumable, "before_train", lambda callback: epochs.append(callback.epoch), raising=False)
    assert main([*FIT, "run"]) == 0
    assert epochs == [1, 2, 0, 1, 2, 0, 1, 2] and contents("run") == unbroken  # the fit resumes; then its two controls


def test_a_full_disk_under_a_checkpoint_is_named(unbroken, monkeypatch, capsys):
    monkeypatch.setattr(Resumable, "every", 0)
    monkeypatch.setattr(torch, "save", Mock(side_effect=RuntimeError("unexpected pos 64 vs 0")))
    assert main([*FIT, "run"]) == 1 and "is the disk full?" in capsys.readouterr().err


@pytest.mark.parametrize("failure, status", [(OSError(28, "No space left on device"), 1), (KeyboardInterrupt(), 130)])
def test_a_run_cut_off_while_saving_does_not_pass_for_whole(unbroken, monkeypatch, failure, status):
    def fsync(_):
        if Path("run/weights.csv").exists():
            raise failure

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main([*FIT, "run"]) == status
    with pytest.raises(ValueError, match="not the output of lbi fit"):
        load_run("run")
    assert main([*FIT, "run"]) == 0 and contents("run") == unbroken


def test_two_runs_fill_one_cache_at_once(tmp_path, monkeypatch):
    def features(_=None):
        return embed(load_domain(images), "resnet18.tv_in1k", 32, exact=True).x

    images = colour_folders(tmp_path / "images", n=24)
    alone = features()
    monkeypatch.setenv("LBI_CACHE", str(tmp_path / "cache"))
    with ThreadPoolExecutor(2) as pool:  # each call has its own connection
        for found in pool.map(features, range(2)):
            torch.testing.assert_close(found, alone, rtol=1e-3, atol=1e-3)
