"""The default callback on labels that are not one class an item, and what it skips."""

from functools import partial

import numpy as np
import pytest
import torch
from fastai.vision.all import Learner, MSELossFlat, SegmentationDataLoaders, get_image_files, set_seed
from helpers import assert_same, blobs, learner, loader, mlp, quiet
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn

from lbi_nb.evidence.scoring import WRONG_LABEL, WRONG_SOURCE
from lbi_nb.ignoring.callback import LearnByIgnoring

WRONG = np.arange(200) % 10 < 3


def points(n, seed, *shape):
    return torch.randn(n, *shape, generator=torch.Generator().manual_seed(seed))


def flags(n, seed):
    x = points(n, seed, 8)
    return x.sign() + 0.3 * points(n, seed + 9, 8), (x > 0).float()


def masks(n, seed):
    x = points(n, seed, 3, 6, 6)
    return x, x.argmax(1)


def one_flag(n, seed):
    x, y, _ = blobs(n, seed)
    return x, y[:, None].float()


def counts(n, seed):
    x = blobs(n, seed)[0]
    return x, x[:, :3].sum(1, keepdim=True).round().long()


def conv_net():
    return nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 3, 1))


KINDS = {
    "flags": (flags, partial(mlp, outputs=8), nn.BCEWithLogitsLoss()),
    "masks": (masks, conv_net, nn.CrossEntropyLoss()),
    "one flag": (one_flag, partial(mlp, outputs=1), nn.BCEWithLogitsLoss()),
    "whole numbers": (counts, partial(mlp, outputs=1), MSELossFlat()),
}


def fitted(kind, relabel, bs=16, **settings):
    make_data, make_model, loss = KINDS[kind]
    x, y = make_data(200, 0)
    cb = LearnByIgnoring(loader(x, relabel(y.clone()), bs=bs), **settings)
    learner(cb, make_model, make_data(48, 1), make_data(16, 2), loss, bs).fit(6, 1e-2)
    return cb


def spoiled(y):
    y[WRONG] = y.roll(1, 0)[WRONG]
    return y


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_labels_are_ignored_and_a_clean_source_is_kept(kind):
    table = fitted(kind, spoiled).weights
    assert roc_auc_score(WRONG, -table.weight) > 0.9
    assert 0.15 < 1 - table.keep.mean() < 0.4 and table.reason[~table.keep].mode()[0] == WRONG_LABEL
    assert fitted(kind, lambda y: y).weights.keep.mean() >= 0.97


@pytest.mark.parametrize("kind", ["flags", "masks"])
def test_a_source_with_shuffled_labels_is_ignored_whole(kind):
    assert set(fitted(kind, lambda y: y.flip(0)).weights.reason) == {WRONG_SOURCE}


def test_masks_are_judged_at_a_batch_size_of_two_and_pins_hold():
    pinned = np.r_[1, 1, 1, 0, np.full(196, np.nan)]
    weights = fitted("masks", spoiled, bs=2, pinned=pinned, steps=20).weights.weight
    assert weights[:4].tolist() == [1, 1, 1, 0] and roc_auc_score(WRONG[4:], -weights[4:]) > 0.95


def test_fastai_segmentation_from_files(tmp_path):
    def dls(name, n, seed, relabel):
        x, y = masks(n, seed)
        for folder, arrays in (("images", (128 + 40 * x).clamp(0, 255).movedim(1, 3)), ("masks", relabel(y))):
            (tmp_path / name / folder).mkdir(parents=True)
            for number, array in enumerate(arrays):
                Image.fromarray(array.byte().numpy()).save(tmp_path / name / folder / f"{number:03}.png")
        files, options = sorted(get_image_files(tmp_path / name / "images")), {"bs": 16, "num_workers": 0, "seed": 0}
        return SegmentationDataLoaders.from_label_func(
            tmp_path, files, lambda file: file.parents[1] / "masks" / file.name, codes=list("abc"), **options
        )

    set_seed(0)
    cb = LearnByIgnoring(dls("source", 200, 0, spoiled).train)
    quiet(Learner(dls("target", 40, 1, lambda y: y), conv_net(), cbs=cb)).fit(6, 5e-2)
    wrong = WRONG[[int(item[-7:-4]) for item in cb.weights.item]]
    assert roc_auc_score(wrong, -cb.weights.weight) > 0.95


def test_a_source_at_another_level_teaches_the_slope_alone():
    def error(balance):
        x, y = counts(200, 0)
        cb = LearnByIgnoring(loader(x, y + 5.0), gamma=3, balance=balance)
        train, valid = ((x, y.float()) for x, y in (counts(16, 1), counts(100, 2)))
        learn = learner(cb, partial(mlp, outputs=1), train, valid, nn.MSELoss())
        learn.fit(10, 2e-2)
        return learn.recorder.values[-1][1]

    assert error(True) < error(False) / 3


@pytest.mark.parametrize("step_size, steps, passes", [("auto", 13, 2), (0.05, 10, 5)])
def test_the_defaults_take_no_pass_for_the_twin_or_the_guide(step_size, steps, passes):
    class Counted(nn.Identity):
        def forward(self, x):
            calls.append(len(x))
            return x

    calls, cb = [], LearnByIgnoring(loader(*blobs(160, 0, 0.3)), step_size=step_size, settle=None)
    learn = learner(cb, partial(mlp, Counted()))
    learn.fit(3, 1e-2)
    calls.clear()
    learn.fit(1, 1e-2)
    per_step = (len(calls) - len(learn.dls.valid)) / steps
    assert per_step == passes if step_size == "auto" else per_step >= passes


def test_evidence_is_renewed_after_doubling_epochs_until_the_weights_settle():
    cb = LearnByIgnoring(loader(*blobs(100, 0, 0.3)))
    learner(cb).fit(15, 1e-2)
    assert np.flatnonzero(np.diff(cb.weight_history, axis=0).any(1)).tolist() == [1, 2, 4]


def test_a_fit_resumed_from_a_checkpoint_renews_alike(tmp_path):
    first, second = (learner(LearnByIgnoring(loader(*blobs(100, 0, 0.3))), path=tmp_path) for _ in range(2))
    first.fit(2, 1e-2)
    first.save("two")
    for learn in (first, second.load("two")):
        set_seed(1)
        learn.dls.train.rng.seed(1)
        learn.fit(1, 1e-2)
    assert_same(*(learn.learn_by_ignoring.levels.state_dict() for learn in (first, second)))
    assert np.diff(second.learn_by_ignoring.weight_history, axis=0)[2].any()
