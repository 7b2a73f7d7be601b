"""DAN, DANN, CDAN and MME inside real learners."""

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    SGD,
    Callback,
    GradientAccumulation,
    ImageDataLoaders,
    Learner,
    MixUp,
    load_learner,
    resnet18,
    vision_learner,
)
from PIL import Image
from torch import nn
from torch.testing import assert_close

from lbi_nb.alignment.adversarial import CDAN, DANN
from lbi_nb.alignment.dan import DAN
from lbi_nb.alignment.mme import MME
from lbi_nb.data.domains import array_domain
from lbi_nb.data.loaders import domain_dls
from lbi_nb.data.storage import InputError

every_method = pytest.mark.parametrize("method", [DAN, DANN, CDAN, MME])


def points(n, shift=0.0, classes="abc"):
    y = np.arange(n) % len(classes)
    x = np.random.default_rng(n).normal(shift, size=(n, 4)) + 3 * np.eye(4)[y]
    return array_domain(x, np.array(list(classes))[y])


def learner(target, *cbs):
    torch.manual_seed(0)
    dls = domain_dls(target, target)
    dls.train.rng.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, len(dls.vocab)))
    return Learner(dls, model, nn.CrossEntropyLoss(), SGD, lr=0.1, cbs=list(cbs))


def fitted(target, *cbs):
    learn = learner(target, *cbs)
    learn.fit(1)
    return nn.utils.parameters_to_vector(learn.model.parameters()).detach()


def scrambled(domain):
    return domain.relabel(np.roll(domain.table.label.to_numpy(), 1))


@every_method
@pytest.mark.parametrize("labels", ["source", "target", "both"])
def test_a_setting_reads_only_its_own_labels(method, labels):
    source, target = points(30, 1.0), points(12)
    plain = fitted(target, method(source, labels, steps=3))
    assert torch.equal(plain, fitted(target, method(scrambled(source), labels, steps=3))) == (labels == "target")
    assert torch.equal(plain, fitted(scrambled(target), method(source, labels, steps=3))) == (labels == "source")
    assert not torch.equal(plain, fitted(target, method(source, labels, weight=0, steps=3)))


@every_method
@pytest.mark.parametrize(("n_source", "n_target"), [(1044, 5), (1, 70)])
def test_unequal_batches(method, n_source, n_target):
    assert fitted(points(n_target), method(points(n_source, 1.0))).isfinite().all()


@every_method
def test_identical_features(method):
    same = array_domain(np.ones((6, 4)), list("ababab"))
    assert fitted(same, method(same, steps=3)).isfinite().all()


def test_mme_moves_head_and_encoder_apart_inside_a_learner():
    source, target = points(30, 1.0), points(12)
    model = learner(target).model
    entropy = torch.distributions.Categorical(logits=model(target.x)).entropy().mean()
    slopes = torch.autograd.grad(entropy, list(model.parameters()))
    expected = torch.cat([sign * slope.flatten() for sign, slope in zip([-1, -1, 1, 1], slopes, strict=True)])
    assert_close(fitted(target, MME(source, weight=10)) - fitted(target, MME(source, weight=0)), expected)


def test_classes_are_matched_by_name():
    source, target = points(30, 1.0), points(12, classes="ac")
    without_b = source[source.table.label != "b"]
    assert_close(fitted(target, DAN(source)), fitted(target, DAN(without_b.relabel(without_b.table.label.str.upper()))))
    with pytest.raises(InputError, match="shares no class"):
        fitted(target, DAN(points(9, classes="xyz")))
    assert fitted(target, DAN(points(9, classes="xyz"), labels="target")).isfinite().all()


def test_a_frozen_encoder_is_reported():
    learn = learner(points(12), MME(points(30)))
    learn.model[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="MME aligns nothing"):
        learn.fit(1)


def test_gradient_accumulation_scales_the_whole_loss():
    source, target = points(30, 1.0), points(12)
    twice = fitted(target, DAN(source, steps=2), GradientAccumulation(24))
    assert_close(twice, fitted(target, DAN(source, steps=1)))


class Bfloat16(Callback):
    "What `to_bf16` does on a GPU."

    order = 10

    def before_batch(self):
        self.cast = torch.autocast("cpu", torch.bfloat16)
        self.cast.__enter__()

    def after_loss(self):
        self.cast.__exit__(None, None, None)


@every_method
def test_mixed_precision(method):
    source, target = points(30, 1.0), points(12)
    low, full = (fitted(target, method(source, steps=3), *extra) for extra in ([Bfloat16()], []))
    assert_close(low, full, atol=0.01, rtol=0)
    assert not torch.equal(low, full)


@pytest.mark.parametrize("method", [CDAN, MME])
def test_vision_learner_fine_tunes_and_exports(tmp_path, method):
    rng = np.random.default_rng(0)
    for name in [f"{domain}/{label}/{n}.png" for domain in ("source", "target") for label in "ab" for n in range(3)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(tmp_path / name)
    dls = ImageDataLoaders.from_folder(tmp_path / "target", valid_pct=0.34, seed=0, bs=4, num_workers=0)
    callback = method(tmp_path / "source", steps=1)
    learn = vision_learner(dls, resnet18, pretrained=False, path=tmp_path, cbs=[MixUp(), callback])
    learn.fine_tune(1)
    assert learn.model[0][1].num_batches_tracked == 2  # the target's batches alone
    learn.export()
    assert str(tmp_path / "source").encode() not in (tmp_path / "export.pkl").read_bytes()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    assert_close(loaded.predict(tmp_path / "target/a/0.png")[2], learn.predict(tmp_path / "target/a/0.png")[2])
