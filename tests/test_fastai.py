"""LearnByIgnoring beside the rest of fastai."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.tabular.all import Normalize as TabularNormalize
from fastai.vision.all import (
    SGD,
    Callback,
    GradientAccumulation,
    GradientClip,
    ImageDataLoaders,
    Learner,
    MixUp,
    Resize,
    SaveModelCallback,
    accuracy,
    set_seed,
    vision_learner,
)
from helpers import assert_same, blobs, colour_folders, copy_of, learner, loader, quiet
from sklearn.metrics import roc_auc_score
from torch import nn

from lbi_nb.data.storage import InputError
from lbi_nb.ignoring.callback import LearnByIgnoring
from lbi_nb.ignoring.learner import lbi_learner
from lbi_nb.training.batches import in_order

RESNET = "resnet18.tv_in1k"
SOURCE = blobs(96, 0, flipped=0.3)


def folder_dls(path, valid_pct=0.25, size=32):
    return ImageDataLoaders.from_folder(path, valid_pct=valid_pct, seed=0, item_tfms=Resize(size), bs=8, num_workers=0)


@pytest.fixture
def folders(tmp_path):
    source = colour_folders(tmp_path / "source", ("blue", "green", "Red"), seed=1)
    return source, colour_folders(tmp_path / "target", ("blue", "red"))


def tiny_cnn():
    return nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(4, 2))


def state(cb):
    return copy_of(cb.levels.state_dict())


def test_fine_tune_a_resnet_then_export_and_predict_without_the_data(folders, tmp_path):
    class Frozen(Callback):
        def after_train(self):
            nets = self.model, cb.levels.twin
            seen.append([[parameter.requires_grad for parameter in net.parameters()] for net in nets])

    source, target = folders
    (source / "blue/0.png").rename(source / "Red/blue.png")
    set_seed(0)
    cb, seen = LearnByIgnoring(folder_dls(source, 1e-9).train), []
    learn = quiet(vision_learner(folder_dls(target), RESNET, metrics=accuracy, cbs=cb, path=tmp_path))
    learn.fine_tune(1, cbs=Frozen())
    assert all(model == twin for model, twin in seen) and not all(seen[0][0]) and all(seen[1][0])
    assert len(cb.weight_history) == 3  # the second fit went on from the first
    assert cb.weights.dropna().sort_values("weight").item.iloc[0].endswith("blue.png")

    learn.export()
    exported, model_size = (tmp_path / "export.pkl").read_bytes(), 4 * sum(p.numel() for p in learn.parameters())
    assert b"source/" not in exported and len(exported) < 1.2 * model_size
    picture = shutil.copy(target / "red/0.png", tmp_path)
    expected = learn.predict(picture)[0]
    for folder in folders:
        shutil.rmtree(folder)
    code = f"from fastai.learner import load_learner; print(load_learner('export.pkl').predict({picture!r})[0])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == expected
    assert len(cb.weights) == 24  # exporting took nothing from the live callback


@pytest.mark.parametrize("as_loader", [True, False])
def test_one_image_reaches_the_model_alike_from_source_and_target(folders, as_loader):
    source, target = folders
    dls = folder_dls(target)
    row = next(row for row, item in enumerate(dls.train.items) if item.parent.name == "red")
    shutil.copy(dls.train.items[row], source / "Red/twin.png")
    cb = LearnByIgnoring(folder_dls(source, 1e-9, size=20).train if as_loader else source, steps=1)
    learn = quiet(vision_learner(dls, RESNET, cbs=cb))
    learn.fit(1)

    twin = np.flatnonzero(cb.weights.item.str.endswith("twin.png"))
    ours = next(cb.batches(cb.feeds["source"], twin, 1))
    x, y = learn.dls.test_dl([dls.train.items[row]], with_labels=True).one_batch()
    assert torch.equal(ours.xb[0], x.as_subclass(torch.Tensor)) and x.min() < 0
    assert ours.yb[0].item() == y.item() == 1


def test_a_source_that_cannot_be_normalised_is_refused(folders):
    plain = loader(torch.rand(8, 3, 32, 32), torch.zeros(8, dtype=torch.long))
    with pytest.raises(InputError, match="normalises"):
        quiet(vision_learner(folder_dls(folders[1]), RESNET, pretrained=True, cbs=LearnByIgnoring(plain))).fit(1)


def test_real_files_with_a_plain_torch_loss(folders):
    cb = LearnByIgnoring.paper(folder_dls(folders[0]).train)
    quiet(Learner(folder_dls(folders[1]), tiny_cnn(), nn.functional.cross_entropy, cbs=cb)).fit(2, 1e-2)
    assert cb.weights.a.min() < 1


def test_mixup_mixes_the_target_batch_alone(folders):
    cb, results = LearnByIgnoring.paper(folders[0], a="off", b="fixed", steps=1), []
    for others in ([], [MixUp()]):
        set_seed(0)
        dls = folder_dls(folders[1])
        learn = quiet(Learner(dls, tiny_cnn(), opt_func=SGD, cbs=[cb, *others]))
        learn.add_cb(Callback(after_backward=lambda self: self.opt.zero_grad()))  # leaves the source's gradient
        cb.batches = lambda feed, rows, *_: cb.for_model(feed, in_order(feed.dl, rows[:16], "cpu"))
        learn.fit(1, 1.0)
        results.append(learn.model.state_dict())
    assert_same(*results)


def test_tabular():
    def table(x, y, *_):
        return pd.DataFrame(x.numpy()).add_prefix("x").assign(kind=["u", "v", "w"] * (len(x) // 3), y=y.numpy())

    def tabular_dls(rows):
        names = {"cat_names": ["kind"], "cont_names": [f"x{column}" for column in range(8)], "y_names": "y"}
        rows, procs = rows.assign(y=rows.y.map({0: "no", 1: "yes"})), [Categorify, TabularNormalize]
        return TabularDataLoaders.from_df(rows, procs=procs, valid_idx=range(9), bs=16, **names), rows

    set_seed(0)
    dls, (foreign, source) = tabular_dls(table(*blobs(60, 1)))[0], tabular_dls(table(*SOURCE))
    cb = LearnByIgnoring(dls.test_dl(source))
    quiet(tabular_learner(dls, layers=[32], cbs=cb)).fit(3, 1e-2)
    assert roc_auc_score(SOURCE[2], -cb.weights.weight) > 0.9
    assert cb.weights.label.tolist() == source.y.tolist()
    with pytest.raises(InputError, match="encodes inputs unlike"):
        quiet(tabular_learner(dls, layers=[32], cbs=LearnByIgnoring(foreign.train))).fit(1)


def test_predicting_and_validating_change_nothing_and_need_no_source():
    untrained = learner(LearnByIgnoring("no such folder"), metrics=accuracy)
    assert len(untrained.validate()) == 2 and len(untrained.get_preds()[0]) == 64

    learn = learner(cb := LearnByIgnoring(loader(*SOURCE)), metrics=accuracy)
    learn.fit(1)
    before = state(cb)
    assert len(learn.validate()) == 2 and len(learn.get_preds()[0]) == 64
    assert_same(before, state(cb))


def test_lr_find_leaves_twin_and_weights_as_they_were(tmp_path):
    learn = learner(cb := LearnByIgnoring.paper(loader(*SOURCE)), path=tmp_path)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    with pytest.raises(InputError, match="no weights until"):
        _ = cb.weights
    learn.fit(1)
    before = state(cb)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert_same(before, state(cb))
    assert len(cb.weight_history) == 2


def test_the_best_model_comes_back_with_its_own_weights(tmp_path):
    class Keep(Callback):
        def after_epoch(self):
            states.append(state(cb))

    cb, states = LearnByIgnoring.paper(loader(*SOURCE)), []
    worst_first = SaveModelCallback(comp=np.greater)  # the loss falls, so "best" is the first epoch
    learner([cb, Keep(), worst_first], path=tmp_path).fit(3, 1e-2)
    assert_same(states[0], state(cb))
    assert not torch.equal(states[0]["b.values"], states[2]["b.values"])


def test_a_saved_learner_loads_its_weights_into_a_new_one(tmp_path):
    first, second = (learner(LearnByIgnoring(loader(*SOURCE)), path=tmp_path) for _ in range(2))
    first.fit(2)
    first.save("two")
    assert second.load("two").learn_by_ignoring.weights.equals(first.learn_by_ignoring.weights)
    second.fit(1)
    assert len(second.learn_by_ignoring.weight_history) == 4


def test_accumulating_8_of_1_equals_a_batch_of_8():
    results = []
    for bs in (8, 1):
        cb = LearnByIgnoring.paper(loader(*SOURCE, bs=bs), loader(*blobs(32, 3), bs=bs), lam=0.1)
        learn = learner([cb, GradientAccumulation(8)], bs=bs, opt_func=SGD)
        learn.fit(2, 0.1)
        results.append((learn.model.state_dict(), state(cb)))
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)
    assert results[0][1]["b.values"].min() < 0.9


def test_gradient_clip_covers_the_source_gradient():
    learn = learner([LearnByIgnoring.paper(loader(*SOURCE), gamma=100, steps=1), GradientClip(0.01)], opt_func=SGD)
    before = nn.utils.parameters_to_vector(learn.model.parameters())
    learn.fit(1, 1.0)
    moved = (nn.utils.parameters_to_vector(learn.model.parameters()) - before).norm()
    assert moved.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("frozen", [True, False])
def test_lbi_learner_is_an_ordinary_learner(folders, tmp_path, frozen):
    from fastai.learner import load_learner

    learn = quiet(lbi_learner(*folders, arch=RESNET, size=32, frozen=frozen))
    learn.fine_tune(1)
    learn.export(tmp_path / "model.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        assert load_learner(tmp_path / "model.pkl").predict(folders[1] / "red/0.png")[0] == "red"
    assert b"source/" not in (tmp_path / "model.pkl").read_bytes()
    if not frozen:
        learn.dls.show_batch(max_n=2)
