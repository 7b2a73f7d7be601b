"""A source reaches the model as the Learner's own items do, whatever wraps it."""

import copy
import inspect
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import before_batch_cb
from fastai.text.all import AWD_LSTM, BaseTokenizer, TextBlock, Tokenizer, awd_lstm_clas_config, text_classifier_learner
from fastai.vision.all import (
    Callback,
    CategoryBlock,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    FocalLossFlat,
    ImageBlock,
    Learner,
    PILImage,
    PILImageBW,
    RandomSplitter,
    TransformBlock,
    error_rate,
    get_image_files,
    parent_label,
    set_seed,
)
from helpers import assert_same, blobs, colour_folders, learner, loader, mlp, quiet
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from lbi_nb.alignment.adversarial import CDAN, DANN
from lbi_nb.alignment.dan import DAN
from lbi_nb.alignment.mme import MME
from lbi_nb.data.domains import array_domain
from lbi_nb.data.loaders import domain_dls
from lbi_nb.data.storage import InputError
from lbi_nb.evidence.scoring import score_source
from lbi_nb.ignoring.callback import LearnByIgnoring
from lbi_nb.ignoring.judging import read_features
from lbi_nb.ignoring.learner import fit_quietly, lbi_learner
from lbi_nb.training.batches import in_order

SOURCE = blobs(96, 0, flipped=0.3)


def colour_model(channels=3):
    return nn.Sequential(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 8)), nn.Linear(8, 3))


class Wrapper(Dataset):
    def __init__(self, base, keep=None, shift=0):
        self.base, self.keep, self.shift = base, keep or range(len(base)), shift

    def __len__(self):
        return len(self.keep)

    def __getitem__(self, row):
        x, y = self.base[self.keep[row]]
        return x, y + self.shift


WRAPPINGS = {
    "random_split": lambda read: random_split(read("green", "red"), [0.9, 0.1])[0],
    "nested": lambda read: Wrapper(Subset(read("green", "red"), [15, 0, 0, 9])),
    "filtered": lambda read: Wrapper(read("green", "red"), [1, 2, 12, 13]),
    "concatenated": lambda read: read("green", "red") + read("blue", "red"),
    "target_transform": lambda read: read("green", "red", target_transform=lambda label: label + 1),
    "filtered and renumbered": lambda read: Wrapper(read("green", "red"), [1, 2, 12, 13], shift=1),
}


@pytest.mark.parametrize("wrapping", [*WRAPPINGS, "the target renumbers"])
def test_a_wrapped_dataset_trains_each_item_as_its_true_class(wrapping, tmp_path):
    def read(*classes, **options):
        return ImageFolder(colour_folders(tmp_path / "-".join(classes), classes), ToTensor(), **options)

    order = [0, 1, 2] if wrapping in WRAPPINGS else [2, 0, 1]  # the learner's ids of blue, green and red
    target = DataLoader(Subset(read("blue", "green", "red", target_transform=order.__getitem__), range(1, 24)), 8)
    cb = LearnByIgnoring(DataLoader(WRAPPINGS.get(wrapping, WRAPPINGS["random_split"])(read), 64))
    quiet(Learner(DataLoaders(target, target), colour_model(), nn.CrossEntropyLoss(), cbs=cb)).fit(1)

    rows, (x,), (y,) = next(cb.batches(cb.feeds["source"], np.arange(len(cb.weights)), 1))
    colours = 2 - x.mean((2, 3)).argmax(1)
    assert y.tolist() == [order[colour] for colour in colours]
    assert cb.weights.label[rows.numpy()].tolist() == [["blue", "green", "red"][colour] for colour in colours]


def inverted(file):
    return PILImage.create(255 - np.asarray(PILImage.create(str(file))))


@pytest.mark.parametrize("from_table", [False, True])
@pytest.mark.parametrize(
    "block, channels", [(ImageBlock(PILImageBW), 1), (TransformBlock(inverted, None, ImageBlock().batch_tfms), 3)]
)
def test_a_folder_is_opened_as_the_learner_opens_its_own_files(block, channels, from_table, tmp_path):
    files = get_image_files(colour_folders(tmp_path / "target", n=3))
    shutil.copytree(tmp_path / "target", tmp_path / "source")
    table = pd.DataFrame({"file": [str(file) for file in files], "label": [file.parent.name for file in files]})
    getters = {"get_x": ColReader("file"), "get_y": ColReader("label")} if from_table else {"get_y": parent_label}
    dls = DataBlock((block, CategoryBlock), **getters).dataloaders(table if from_table else files, bs=4, num_workers=0)
    quiet(Learner(dls, colour_model(channels), cbs=(cb := LearnByIgnoring(tmp_path / "source")))).fit(1)
    ours = next(cb.batches(cb.feeds["source"], np.arange(1), 1)).xb[0]
    assert torch.equal(
        ours, dls.test_dl([(str if from_table else Path)(cb.weights.item[0])]).one_batch()[0].as_subclass(torch.Tensor)
    )


@pytest.mark.parametrize("method", [LearnByIgnoring, DANN])
def test_a_text_classifier_on_texts_of_many_lengths(method):
    def reviews(n):
        words = {"bad": ["awful", "poor", "the"], "good": ["great", "fine", "the"]}
        return pd.DataFrame([(" ".join(rng.choice(words[y], rng.integers(3, 20))), y) for y in [*words] * n])

    def longest_first(_, inputs):
        assert ((inputs[0] != 1).sum(1).diff() <= 0).all()  # or fastai's encoder cuts the long ones short

    set_seed(0)
    rng, blocks = (
        np.random.default_rng(0),
        (TextBlock(Tokenizer(BaseTokenizer()), min_freq=1, seq_len=8), CategoryBlock),
    )
    block = DataBlock(blocks, get_x=ColReader(0), get_y=ColReader(1), splitter=RandomSplitter(seed=0))
    dls, source = block.dataloaders(reviews(15), bs=12, num_workers=0), reviews(24)
    config = awd_lstm_clas_config | {"emb_sz": 16, "n_hid": 16, "n_layers": 1}
    learn = quiet(text_classifier_learner(dls, AWD_LSTM, seq_len=8, config=config, pretrained=False))
    learn.model.register_forward_pre_hook(longest_first)
    learn.fit(2, cbs=(cb := method(dls.test_dl(source, with_labels=True))))
    assert np.isfinite(learn.recorder.values[-1][:2]).all()
    if method is LearnByIgnoring:
        assert cb.weights.label.tolist() == source[1].tolist()
        feed = cb.feeds["source"]
        together, *alone = (
            read_features(learn.model, cb.task_head, feed, in_order(feed.dl, rows, None).batches(1))
            for rows in (np.arange(6), *np.arange(6)[:, None])
        )
        np.testing.assert_allclose(together, np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize("method", [LearnByIgnoring, DAN])
def test_callbacks_that_rewrite_batches_and_outputs_apply_to_the_source(method):
    class Boxed(nn.Sequential):
        def forward(self, x):
            return {"logits": super().forward(x)}

    class Unbox(Callback):
        order = -1

        def after_pred(self):
            self.learn.pred = self.pred["logits"]

    def doubled(data):
        return 2 * data[0], data[1]

    halve, counted = before_batch_cb(lambda _, xb, yb: ((xb[0] / 2,), yb)), []
    plain = learner(method(loader(*SOURCE)))
    plain.fit(1)
    cbs = [method(loader(*doubled(SOURCE))), halve, Unbox(), Callback(after_pred=counted.append)]
    plumbed = learner(cbs, lambda: Boxed(*mlp()), doubled(blobs(48, 1)))
    plumbed.fit(1)
    assert_same(plain.model.state_dict(), plumbed.model.state_dict())
    assert len(counted) == plain.train_iter + 4  # the target's training and validation batches


@pytest.mark.parametrize("classes", ["abc", "b", "bz"])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, CrossEntropyLossFlat, FocalLossFlat])
def test_class_weights_with_a_source_of_other_classes(loss, classes):
    source, target = (
        array_domain(SOURCE[0], list(classes) * (96 // len(classes))),
        array_domain(blobs(32, 1)[0], [*"ab"] * 16),
    )
    cb = LearnByIgnoring.paper(source)
    learn = quiet(Learner(domain_dls(target, target), mlp(), loss(weight=torch.tensor([1.0, 3.0])), cbs=cb))
    learn.fit(1)
    assert cb.levels.twin[1].weight.shape[0] == len(classes) and np.isfinite(learn.recorder.values).all()


@pytest.mark.parametrize(
    "method, setting",
    [
        *((LearnByIgnoring, {name: value}) for name in ("evidence", "balance") for value in ("off", None, 0.5)),
        *((LearnByIgnoring, {"settle": value}) for value in (5, -0.1, "never", True)),
        *(
            (LearnByIgnoring, {name: value})
            for name in ("lam", "gamma", "step_size")
            for value in (-1, np.nan, None, "1")
        ),
        *((method, {"steps": value}) for method in (LearnByIgnoring, MME) for value in (0, 2.5, "all")),
        (LearnByIgnoring, {"a": False}),
        (LearnByIgnoring, {"b": "learnt"}),
        (DAN, {"weight": np.inf}),
        (CDAN, {"width": 0}),
        (DANN, {"lr": "high"}),
    ],
)
def test_a_wrong_setting_is_refused_at_once(method, setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))}"):
        method("no such folder", **setting)


@pytest.mark.parametrize("function", [LearnByIgnoring, lbi_learner, DAN, DANN, CDAN, MME])
def test_help_explains_every_argument(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind != parameter.VAR_KEYWORD and f" {name}: " in function.__doc__


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cb: pickle.loads(pickle.dumps(cb))])
@pytest.mark.parametrize(
    "make", [lambda source: LearnByIgnoring(source, lam=0.5), lambda source: DANN(source, width=8)]
)
def test_a_copy_trains_as_the_original_would(make, duplicate):
    def trained(cb):
        learn = learner(cb)
        learn.fit(1)
        return learn.model.state_dict()

    expected = trained(used := make(loader(*SOURCE)))
    for cb in (make(loader(*SOURCE)), learner(make(loader(*SOURCE))).cbs[-1], used):
        assert_same(trained(duplicate(cb)), expected)


def test_a_copied_learner_keeps_its_weights_and_trains_apart():
    learn = learner(cb := LearnByIgnoring(loader(*SOURCE)))
    learn.fit(1)
    other = copy.deepcopy(learn)
    assert other.learn_by_ignoring.weights.equals(cb.weights)
    other.fit(1)
    assert (len(other.learn_by_ignoring.weight_history), len(cb.weight_history)) == (3, 2)


@pytest.mark.parametrize("method", [LearnByIgnoring, DANN])
def test_summary_before_training_and_a_model_with_our_attribute_names(method):
    def model():
        net = mlp()
        vars(net).update(dict.fromkeys(["groups", "levels", "plan", "feeds", "offset", "a", "width", "precision"], 1))
        return net

    learn = learner(method(loader(*SOURCE)), model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert "Linear" in learn.summary()
        learn.fit(1)
    assert len(learn.validate()) == 1


def test_the_table_gives_reasons_and_survives_a_checkpoint(tmp_path):
    first, second = (learner(LearnByIgnoring(loader(*SOURCE)), path=tmp_path) for _ in range(2))
    first.fit(1)
    table = second.load(first.save("one").stem).learn_by_ignoring.weights
    assert table.equals(first.learn_by_ignoring.weights) and (table.reason[~table.keep] != "").all()
    suggested = table[table.suggested != ""]
    assert len(suggested) > 20 and (suggested.suggested.astype(int) == 1 - suggested.label).all()


def test_weights_can_start_from_score_source():
    scores = score_source(*SOURCE[:2])
    learner(cb := LearnByIgnoring(loader(*SOURCE), evidence=scores)).fit(1)
    np.testing.assert_allclose(cb.weight_history[0], scores.weight, atol=1e-6)
    with pytest.raises(InputError, match="each of the 96 source items"):
        learner(LearnByIgnoring(loader(*SOURCE), evidence=scores[:5])).fit(1)


def test_lbi_learner_takes_a_learners_options():
    source, target, rates = array_domain(*SOURCE[:2]), array_domain(*blobs(40, 1)[:2]), []
    watch = Callback(before_step=lambda self: rates.append(self.opt.param_groups[-1]["lr"]))
    learn = quiet(lbi_learner(source, target, metrics=error_rate, cbs=watch, lr=0.02, a="off", steps=3))
    learn.fit(1)
    assert rates == [0.02] * 3 and learn.recorder.metric_names[3] == "error_rate"


def test_a_full_learner_reads_the_source_only_when_it_trains(tmp_path):
    source, target = (colour_folders(tmp_path / str(seed), n=4, seed=seed) for seed in range(2))
    (source / "red/0.png").write_bytes((picture := (source / "red/0.png").read_bytes())[:50])
    learn = lbi_learner(source, target, None, "test_resnet.r160_in1k", 32, frozen=False, lr=0.0)
    assert not learn.model[-1].weight.any()
    (source / "red/0.png").write_bytes(picture)
    fit_quietly(learn, 1)
    assert [learn.predict(target / name / "0.png")[0] for name in learn.dls.vocab] == learn.dls.vocab
