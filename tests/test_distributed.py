"""Two gloo processes against one."""

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from fastai.optimizer import SGD
from helpers import blobs, copy_of, learner, loader
from torch.nn.parallel import DistributedDataParallel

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


def worker(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    torch.save([train(preset, rank, 2) for preset in (LearnByIgnoring.paper, LearnByIgnoring)], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_share_one_twin_and_one_weight_table(tmp_path):
    multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], train(LearnByIgnoring.paper), rtol=0, atol=2e-3)
    assert (first[0]["b.values"] < 1).any() and (first[1]["b.values"] < 1).sum() > 40
