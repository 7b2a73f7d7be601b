"""Learning the weights: they move, stay finite, land on the right rows and disturb nothing."""

import copy
import gc
from functools import partial
from itertools import product

import numpy as np
import pytest
import timm
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.optimizer import SGD
from helpers import assert_same, blobs, copy_of, learner, loader, mlp
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lbi_nb.data.domains import array_domain
from lbi_nb.data.loaders import domain_dls
from lbi_nb.data.storage import InputError
from lbi_nb.ignoring.callback import LearnByIgnoring

PRESETS = pytest.mark.parametrize("preset", [LearnByIgnoring, LearnByIgnoring.paper], ids=["defaults", "paper"])
SOURCE = blobs(200, 0, flipped=0.3)


def fitted(cb, epochs=6, lr=1e-2, others=(), **options):
    learn = learner([cb, *others], **options)
    learn.fit(epochs, lr)
    return learn


def found(cb, wrong=SOURCE[2], column="weight"):
    return roc_auc_score(wrong, -cb.weights[column])


def finite(learn):
    return np.isfinite(np.array(learn.recorder.values, dtype=float)).all()


@PRESETS
@pytest.mark.parametrize("workers", [0, 3])
def test_flipped_labels_rank_lowest_whatever_the_loader(preset, workers):
    cb = preset(loader(*SOURCE, drop_last=True, num_workers=workers))
    fitted(cb, epochs=4)
    assert found(cb) > 0.9
    assert found(cb, column="a") > 0.7
    assert cb.weights.item.tolist() == list(range(200))


def test_a_pytorch_loader_serves_as_source():
    cb = LearnByIgnoring(DataLoader(TensorDataset(*SOURCE[:2]), batch_size=16))
    fitted(cb, epochs=1)
    assert found(cb) > 0.95


def test_a_setting_that_leaves_a_without_gradient_says_so():
    with pytest.warns(UserWarning, match="lam is 0"):
        fitted(LearnByIgnoring.paper(loader(*SOURCE), lam=0), epochs=1)
    with pytest.warns(UserWarning, match="nothing in the encoder is trainable"):
        fitted(LearnByIgnoring.paper(loader(*SOURCE)), epochs=1, make_model=lambda: nn.Sequential(nn.Linear(8, 2)))


@pytest.mark.parametrize("a, b", list(product(["off", "fixed", "learned"], repeat=2)))
def test_each_ablation_learns_what_it_should(a, b):
    cb = LearnByIgnoring.paper(loader(*SOURCE), loader(*blobs(32, 3)), a=a, b=b)
    fitted(cb, epochs=1)
    table = cb.weights
    for column, mode in ((table.a, a), (table.b, b)):
        assert {"off": column.isna().all(), "fixed": (column == 1).all(), "learned": column.min() < 1}[mode]
    if "learned" in (a, b):
        assert table.weight.equals(table.b if b == "learned" else table.a)


def test_the_paper_preset_is_eq_5_step_for_step():
    """One full-batch step against Eq. 6, 13 and 14 written out."""
    source, target, lr, lam, gamma = blobs(16, 0), blobs(16, 1), 0.1, 0.5, 0.7
    cb = LearnByIgnoring.paper(loader(*source), loader(*blobs(16, 3)), lam=lam, gamma=gamma)
    learn = learner(cb, train=target, opt_func=SGD)
    twin, model = copy.deepcopy(learn.model), copy.deepcopy(learn.model)
    learn.fit(1, lr)

    def loss(net, data):
        return nn.functional.cross_entropy(net(data[0]), data[1])

    loss(twin, source).backward()
    torch.optim.SGD(twin.parameters(), lr).step()
    pairs = zip(model[0].parameters(), twin[0].parameters(), strict=True)
    (loss(model, target) + lam * sum((w - v).square().sum() for w, v in pairs) + gamma * loss(model, source)).backward()
    torch.optim.SGD(model.parameters(), lr).step()
    torch.testing.assert_close(learn.model.state_dict(), model.state_dict())
    torch.testing.assert_close(cb.levels.twin.state_dict(), twin.state_dict())


@PRESETS
@pytest.mark.parametrize("flipped, step_size", [(1.0, 0.05), (0.0, 0.05), (0.3, 1e6)])
def test_extreme_sources_and_steps_stay_finite(preset, flipped, step_size):
    cb = preset(loader(*blobs(100, 0, flipped)), step_size=step_size)
    learn = fitted(cb, epochs=3)
    assert finite(learn) and cb.weights.weight.between(0, 1).all()
    assert list(learn.recorder.metric_names[3:6]) == ["mean_weight", "ignored", "eff_size"]
    if preset is LearnByIgnoring and step_size < 1:
        assert abs(cb.weights.keep.mean() - (1 - flipped)) < 0.05


def test_scoring_leaves_model_optimiser_and_statistics_alone():
    def everything(learn):
        twin, opt = cb.levels.twin, learn.opt.state_dict()["state"]
        moments = {f"{number}.{name}": value for number, state in enumerate(opt) for name, value in state.items()}
        return copy_of(learn.model.state_dict() | twin.state_dict(prefix="twin.") | moments)

    class Before(Callback):
        def after_step(self):
            self.learn.seen = everything(self.learn), cb.levels.b.values.clone()

    class After(Callback):
        order = 20

        def after_step(self):
            assert_same(self.learn.seen[0], everything(self.learn))
            moved.append(not torch.equal(self.learn.seen[1], cb.levels.b.values))

    cb, moved = LearnByIgnoring.paper(loader(*SOURCE)), []
    fitted(cb, epochs=1, others=[Before(), After()], make_model=lambda: mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)))
    assert any(moved)


def test_batch_norm_and_dropout_with_a_last_batch_of_one():
    def conv_net():
        body = [nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 8, 8), nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(0.3)]
        return nn.Sequential(nn.Sequential(*body), nn.Linear(8, 2))

    source = blobs(193, 0, flipped=0.3)
    cb = LearnByIgnoring.paper(loader(*source), loader(*blobs(17, 3)))
    assert finite(fitted(cb, make_model=conv_net, train=blobs(33, 1)))
    assert found(cb, source[2]) > 0.85


@PRESETS
def test_dead_units_unused_parameters_and_zero_weights(preset):
    def dead():
        model = mlp()
        model.unused = nn.Parameter(torch.ones(3))
        nn.init.constant_(model[0][0].bias, -100)
        nn.init.zeros_(model[1].weight)
        return model

    cb = preset(loader(*SOURCE))
    assert finite(fitted(cb, epochs=2, make_model=dead))
    assert np.isfinite(cb.weights[["weight", "a", "b"]]).all(axis=None)


class OnCpu(MixedPrecision):
    """fastai's mixed precision, which is otherwise a no-op without CUDA."""

    def before_fit(self):
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[self.amp_mode.value]
        self.autocast, self.scales = torch.autocast("cpu", dtype), []
        self.learn.scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=dtype == torch.float16)


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_mixed_precision_ranks_as_float32_does(mode):
    full, half = (LearnByIgnoring.paper(loader(*SOURCE)) for _ in range(2))
    fitted(full, epochs=3)
    fitted(half, epochs=3, others=[OnCpu(mode)])
    assert half.precision is not None
    for column in "ab":
        assert spearmanr(full.weights[column], half.weights[column]).statistic > 0.95


@pytest.mark.parametrize("where", ["source", "target", "guide"])
def test_a_step_that_overflows_leaves_the_weights_alone(where):
    data = {name: blobs(32, seed) for seed, name in enumerate(["source", "target", "guide"])}
    data[where] = (data[where][0] * 1e6, data[where][1])
    cb = LearnByIgnoring.paper(loader(*data["source"]), loader(*data["guide"]))
    learn = fitted(cb, epochs=1, others=[OnCpu("fp16")], train=data["target"])
    assert (cb.weights[["a", "b"]] == 1).all(axis=None)
    assert all(parameter.isfinite().all() for parameter in learn.model.parameters())


def test_memory_is_flat_from_step_20_to_step_200():
    class Count(Callback):
        def after_batch(self):
            if self.training and self.iter in (20, 199):
                gc.collect()
                sizes.append(sum(o.numel() for o in gc.get_objects() if type(o) is torch.Tensor))

    sizes = []
    fitted(LearnByIgnoring.paper(loader(*SOURCE), steps=200), epochs=1, others=[Count()])
    assert sizes[1] - sizes[0] < 3 * 180  # fastai records a loss a step; one leaked batch of losses would be 16


@PRESETS
def test_validation_labels_steer_nothing(preset):
    x, y, _ = blobs(64, 2)
    runs = []
    for labels in (y, 1 - y):
        cb = preset(loader(*SOURCE))
        runs.append((fitted(cb, epochs=2, valid=(x, labels)).model.state_dict(), cb.weights))
    assert_same(runs[0][0], runs[1][0])
    assert runs[0][1].equals(runs[1][1])


def test_weight_zero_equals_dropping_the_item_and_pins_hold():
    x, y, wrong = SOURCE
    pinned = np.where(wrong, 0, np.where(np.arange(200) < 20, 1, np.nan))
    runs = []
    for inputs in (x, torch.where(torch.from_numpy(wrong)[:, None], torch.nan, x)):
        cb = LearnByIgnoring(loader(inputs, y), pinned=pinned)
        runs.append(fitted(cb, epochs=3).model.state_dict())
    assert_same(*runs)
    np.testing.assert_array_equal(cb.weights.weight[~np.isnan(pinned)], pinned[~np.isnan(pinned)])


@PRESETS
def test_a_source_with_other_classes(preset):
    x, y, _ = blobs(90, 0)
    source = array_domain(x, np.where(np.arange(90) < 30, "other", np.array(["A", "c"])[y]))
    target = array_domain(blobs(32, 1)[0], ["a", "c"] * 16)
    learn = learner(cb := preset(source))
    learn.dls = domain_dls(target, target[[0, 1]], bs=16)
    learn.fit(3, 1e-2)
    table, unshared = cb.weights, np.arange(90) < 30
    assert cb.levels.twin[1].weight.shape[0] == 3
    assert table.b.isna().tolist() == unshared.tolist()
    assert table.weight[unshared].equals(table.a[unshared])


def test_class_ids_beyond_the_model_are_refused():
    with pytest.raises(InputError, match="class ids beyond"):
        fitted(LearnByIgnoring(loader(SOURCE[0], SOURCE[1] + 1)))


@pytest.mark.parametrize("useless", [False, True])
def test_regression(useless):
    def line(n, seed):
        x = blobs(n, seed)[0]
        return x, x[:, :1] - x[:, 3:4] + 0.3 * x[:, 5:6] * x[:, 6:7]

    def loss(cb):
        data = {"train": line(48, 1), "valid": line(200, 2), "make_model": partial(mlp, outputs=1)}
        return fitted(cb, epochs=9, loss=nn.MSELoss(), **data).recorder.values[-1][1]

    x, y = line(200, 0)
    source = loader(x, y.roll(1) if useless else torch.where(torch.from_numpy(SOURCE[2])[:, None], -y, y))
    ours = loss(cb := LearnByIgnoring(source))
    assert ours < 1.25 * loss(LearnByIgnoring(source, a="off", b="off"))
    assert ours < loss(LearnByIgnoring(source, a="off", b="fixed", gamma=1.0)) / 2
    assert useless or found(cb) > 0.85


class TextTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.block = nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.out = nn.Linear(16, 2)

    def forward(self, tokens):
        return self.out(self.block(self.words(tokens)).mean(1))


def sentences(n, seed):
    y = torch.arange(n) % 2
    return torch.randint(10, (n, 6), generator=torch.Generator().manual_seed(seed)) + 8 * y[:, None], y


def pictures(n, seed):
    x, y, _ = blobs(n, seed)
    return x[:, :3, None, None] + torch.randn(n, 3, 16, 16, generator=torch.Generator().manual_seed(seed)), y


def vit():
    return timm.create_model("vit_tiny_patch16_224", img_size=16, patch_size=8, depth=1, embed_dim=24, num_classes=2)


@PRESETS
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("make_model, make_data", [(TextTransformer, sentences), (vit, pictures)])
def test_transformers(preset, precision, make_model, make_data):
    (x, y), wrong = make_data(96, 0), SOURCE[2][:96]
    cb = preset(loader(x, torch.where(torch.from_numpy(wrong), 1 - y, y)))
    options = {"make_model": make_model, "train": make_data(48, 1), "valid": make_data(16, 2)}
    assert finite(fitted(cb, epochs=4, lr=3e-3, others=[OnCpu(precision)] if precision else [], **options))
    assert found(cb, wrong) > 0.8
