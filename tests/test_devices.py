"""Placement and randomness: on NVIDIA's GPU if there is one, else on a pretend CUDA device and a pretend MPS one."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from helpers import blobs, colour_folders, loader, mlp, quiet
from pretend import pretend
from torch import nn
from torch.nn.functional import cross_entropy

from lbi_nb.alignment.adversarial import CDAN, DANN
from lbi_nb.alignment.dan import DAN
from lbi_nb.alignment.mme import MME
from lbi_nb.cli import main
from lbi_nb.data.reading import load_domain
from lbi_nb.features.images import embed
from lbi_nb.ignoring.callback import LearnByIgnoring
from lbi_nb.ignoring.finetune import Resumable, fine_tune
from lbi_nb.ignoring.hypergradient import Pass
from lbi_nb.kernel.kmm import kmm
from lbi_nb.kernel.mmd import mmd, mmd_test

TINY = "test_resnet.r160_in1k"
KINDS = ["cuda"] if (REAL := torch.cuda.is_available()) else ["cuda", "mps"]


class Gpu:
    """A real GPU, which answers the same questions as a pretend one."""

    def __init__(self):
        torch.cuda.init()
        self.name, self.generator = torch.device("cuda", 0), torch.cuda.default_generators[0]

    def holds(self, tensor):
        return tensor.is_cuda

    @property
    def operations(self):
        return torch.cuda.memory_stats()["allocation.all.allocated"]


def accelerator(kind):
    return nullcontext(Gpu()) if REAL else pretend(kind)


@pytest.fixture(params=KINDS)
def device(request, tmp_path, monkeypatch):
    monkeypatch.setenv("LBI_CACHE", str(tmp_path / "cache"))
    with accelerator(request.param) as device:
        yield device


def named_loader(n, seed, classes):
    dl = loader(*blobs(n, seed, 0.2))
    dl.dataset = type("Named", (list,), {"classes": classes})(dl.dataset)
    return dl


def learner(cb, device, path):
    dls = DataLoaders(named_loader(32, 1, ["a", "b"]), loader(*blobs(16, 2)), device=device.name)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))
    return quiet(Learner(dls, mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)), loss, cbs=cb, path=path))


def test_the_pretend_device_fails_as_a_real_one(device):
    there, here = torch.ones(3, device=device.name), torch.ones(3)
    assert (there.device, (2 * there).device, there.cpu().device) == (device.name, device.name, here.device)
    for mistake in (lambda: there + here, lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError), match=f"{device.name.type}|same device"):
            mistake()
    if device.name.type == "mps":
        pytest.raises(TypeError, there.double)
    state = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(there), torch.rand_like(there))
    assert torch.equal(state, torch.get_rng_state())


def test_a_repeated_pass_has_the_same_dropout_and_takes_no_random_numbers(device):
    model, x = mlp(nn.Dropout(0.5)).to(device.name), torch.ones(8, 8, device=device.name)
    first, second = (Pass(model, (x,), lambda output: output[:, 0]) for _ in range(2))
    losses = first(), second()
    state = device.generator.get_state()
    assert torch.equal(first(), losses[0]) and not torch.equal(*losses)
    assert torch.equal(state, device.generator.get_state())


@pytest.mark.parametrize("preset", [LearnByIgnoring, LearnByIgnoring.paper])
def test_training_goes_on_after_any_load(device, preset, tmp_path):
    first, fresh = (learner(preset(named_loader(32, 0, ["b", "c"])), device, tmp_path) for _ in range(2))
    first.fit(1, cbs=SaveModelCallback(with_opt=True))
    first.lr_find(num_it=2, show_plot=False, suggest_funcs=None)
    for learn in (first, fresh.load("model")):
        learn.fit(1)
        cb = learn.learn_by_ignoring
        assert all(map(device.holds, [*cb.levels.parameters(), *cb.levels.buffers()]))
        assert len(cb.weight_history) == 3 and np.isfinite(cb.weights.weight).all()


@pytest.mark.parametrize("method", [DAN, DANN, CDAN, MME])
def test_alignment(device, method, tmp_path):
    learn = learner(method(named_loader(32, 0, ["b", "a"])), device, tmp_path)
    learn.fit(1)
    assert all(device.holds(parameter) and parameter.isfinite().all() for parameter in learn.model.parameters())
    assert cross_entropy(*learn.get_preds()).isfinite()


def test_fine_tuning_and_resuming(device, tmp_path, monkeypatch):
    def interrupt(callback):
        if callback.epoch == 1:
            raise KeyboardInterrupt

    def fit():
        return fine_tune(source, target, target.classes, arch=TINY, size=32, epochs=2, checkpoints=tmp_path / "kept")

    source, target = (load_domain(colour_folders(tmp_path / str(seed), n=4, seed=seed)) for seed in range(2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Resumable, "every", 0)
        patch.setattr(Resumable, "before_train", interrupt, raising=False)
        fit()
    assert list((tmp_path / "kept").glob("*/1.pth"))
    tuned = fit()
    assert all(map(device.holds, tuned.model.parameters())) and tuned.history.shape == (3, 12)


def test_the_command_fine_tunes_and_predicts(device, tmp_path, capsys):
    source, target, pool = (str(colour_folders(tmp_path / str(seed), n=4, seed=seed)) for seed in range(3))
    run, options = str(tmp_path / "run"), ["--full", "--arch", TINY, "--size", "32", "--epochs", "1"]
    assert main(["fit", source, "--target", target, "--unlabelled", pool, "--out", run, *options]) == 0
    before = device.operations
    assert main(["predict", run, f"{pool}/red/0.png"]) == 0
    assert ",red," in capsys.readouterr().out and device.operations > before > 0


@pytest.mark.parametrize("kind", KINDS)
def test_embedding_and_kernels_give_what_the_cpu_does(kind, tmp_path, monkeypatch):
    def results(where):
        monkeypatch.setenv("LBI_CACHE", str(tmp_path / where))
        a, b = (blobs(40, seed)[0].to(where) + seed for seed in range(2))
        found = embed(images, TINY, 32, exact=True).x, mmd(a, b), kmm(a, b)
        return [torch.as_tensor(value).cpu().double() for value in found], mmd_test(a, b)

    images = load_domain(colour_folders(tmp_path / "images", n=1))
    with patch("torch.cuda.is_available", lambda: False):
        expected, _ = results("cpu")
    with accelerator(kind) as device:
        found, test = results(kind)
        before = device.operations
        embed(images, TINY, 33)
        assert device.operations > before
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=1e-2)
    assert test.p_value < 0.05
