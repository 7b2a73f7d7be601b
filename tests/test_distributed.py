"""Two gloo processes against one."""

import os
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from fastai.callback.core import Callback
from fastai.optimizer import SGD
from helpers import blobs, copy_of, learner, loader
from torch.nn.parallel import DistributedDataParallel

from lbi_nb.alignment.dan import DAN
from lbi_nb.data.harm import digit_domains, random_labels
from lbi_nb.data.splits import k_shot
from lbi_nb.fit.runs import load_run
from lbi_nb.ignoring.callback import LearnByIgnoring


def train(preset, rank=0, ranks=1):
    """50 source items at batch 12 a rank; each rank has its share of the target."""
    bs, (x, y, _) = 24 // ranks, blobs(24, 1)
    cb = preset(loader(*blobs(50, 0, 0.3), bs=bs), loader(*blobs(24, 3), bs=bs), lam=0.1, steps=3, step_size=0.02)
    learn = learner(cb, train=(x.chunk(ranks)[rank], y.chunk(ranks)[rank]), bs=bs, opt_func=SGD)
    if ranks > 1:
        learn.model = DistributedDataParallel(learn.model)
    torch.manual_seed(rank)
    learn.fit(2, 0.1)
    return copy_of(cb.levels.state_dict()) | cb.network.state_dict()


def train_in_context(method, rank):
    """fastai's validation loader sends the order of the rows through CUDA, which gloo does not need."""
    import fastai.distributed  # noqa: F401

    learn, seen = learner(cb := method(loader(*blobs(50, 0, 0.3), bs=12)), bs=12), []
    learn.add_cb(Callback(before_step=lambda self: seen.append(self.x)))
    torch.manual_seed(rank)
    with patch.object(torch.Tensor, "cuda", lambda tensor: tensor), learn.distrib_ctx(sync_bn=False, cpu=True):
        learn.fit(2, 0.01)
    return learn.model.state_dict() | (copy_of(cb.levels.state_dict()) if method is LearnByIgnoring else {}), seen[0]


def worker(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    torch.save([train(preset, rank, 2) for preset in (LearnByIgnoring.paper, LearnByIgnoring)], folder / f"{rank}.pt")
    if find_spec("accelerate"):
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="localhost"
        )
        torch.save([train_in_context(method, rank) for method in (LearnByIgnoring, DAN)], folder / f"context{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    multiprocessing.spawn(worker, (folder := tmp_path_factory.mktemp("ranks"),), nprocs=2)
    return lambda name: [torch.load(folder / f"{name}{rank}.pt") for rank in range(2)]


def test_distrib_ctx_trains_one_model_on_different_shards(results):
    pytest.importorskip("accelerate")
    for (first, first_batch), (second, second_batch) in zip(*results("context"), strict=True):
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert len(torch.cat([first_batch, second_batch]).unique(dim=0)) == 24


def test_two_ranks_share_one_twin_and_one_weight_table(results):
    first, second = results("")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], train(LearnByIgnoring.paper), rtol=0, atol=2e-3)
    assert (first[0]["b.values"] < 1).any() and (first[1]["b.values"] < 1).sum() > 40


def test_torchrun_shares_out_the_command_and_stores_one_run(tmp_path):
    source, target = digit_domains()
    (source, spoiled), (shots, rest) = random_labels(source[range(400)]), k_shot(target, 6)
    for name, domain in {"source": source, "target": shots, "test": rest[range(200)]}.items():
        np.savez(tmp_path / name, features=domain.features, labels=domain.table.label.to_numpy(str))
    script = """
import os, sys
from lbi_nb.cli import main
from lbi_nb.ignoring.finetune import Resumable

Resumable.after_train = lambda self: open("steps" + os.environ["RANK"], "w").write(str(self.n_iter))
sys.exit(main())
"""
    (tmp_path / "command.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    fit = "fit source.npz --target target.npz --test test.npz --arch small_cnn --full --epochs 4 --out run"
    command = [*torchrun, "--nproc-per-node=2", "command.py", *fit.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote the model") == 1
    assert [(tmp_path / f"steps{rank}").read_text() for rank in range(2)] == ["7", "7"]  # 400 items, 2 x 32 a step
    run = load_run(tmp_path / "run")
    assert run.metrics["accuracy"]["lbi"] > 0.8 and (run.weights.keep != spoiled).mean() > 0.85
