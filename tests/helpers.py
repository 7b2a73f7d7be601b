"""Small learners and data that several test files share."""

import numpy as np
import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.torch_core import set_seed
from fastcore.basics import noop
from PIL import Image
from torch import nn

COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 70), "red": (210, 50, 40)}


def colour_folders(root, classes=tuple(COLOURS), n=8, seed=0):
    """Class folders of noisy 32 px PNG files, each class of one colour."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(n):
            pixels = (rng.normal(0, 25, (32, 32, 3)) + COLOURS[name.lower()]).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def blobs(n, seed, flipped=0.0):
    """Two classes of points in 8 dimensions, and which labels are flipped."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % 2
    x = torch.randn(n, 8, generator=generator) + 1.5 * (2 * y[:, None] - 1) * (torch.arange(8) < 3)
    wrong = torch.randperm(n, generator=generator) < flipped * n
    return x, torch.where(wrong, 1 - y, y), wrong.numpy()


def loader(x, y, *_, bs=16, **options):
    return DataLoader(list(zip(x, y, strict=True)), bs=bs, **({"shuffle": True} | options))


def mlp(*middle, outputs=2):
    return nn.Sequential(nn.Sequential(nn.Linear(8, 16), *middle, nn.ReLU()), nn.Linear(16, outputs))


def learner(cbs, make_model=mlp, train=None, valid=None, loss=nn.functional.cross_entropy, bs=16, **options):
    """A quiet, seeded Learner on 48 clean points."""
    set_seed(0)
    dls = DataLoaders(loader(*(train or blobs(48, 1)), bs=bs), loader(*(valid or blobs(64, 2)), shuffle=False))
    return quiet(Learner(dls, make_model(), loss, cbs=cbs, **options))


def quiet(learn):
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    learn.logger = noop
    return learn


def copy_of(state):
    return {name: value.clone() for name, value in state.items() if isinstance(value, torch.Tensor)}


def assert_same(first, second):
    torch.testing.assert_close(copy_of(first), copy_of(second), rtol=0, atol=0)
