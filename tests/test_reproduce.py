"""Whole experiments on generated images, and the paper protocol on a few real steps."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import Learner
from PIL import Image

from lbi_nb.data.benchmarks import IMAGECLEF, OFFICE31, OFFICEHOME, Benchmark, Folder, Release
from lbi_nb.experiments import comparisons
from lbi_nb.experiments.comparisons import Comparison, make_setup
from lbi_nb.experiments.methods import Method, table_methods
from lbi_nb.experiments.protocols import FROZEN, PAPER, accuracy_on
from lbi_nb.experiments.reproduce import reproduce_sweeps, reproduce_table, table_results
from lbi_nb.experiments.runner import load_results, local_workers
from lbi_nb.features.backbones import Backbone

DATA = os.environ.get("LBI_DATA", "")
needs_data = pytest.mark.skipif(not DATA, reason="set LBI_DATA to the folder of benchmark data")

BRIEF = FROZEN._replace(name="brief", arch="resnet18.tv_in1k", size=32, epochs=2, decay_at=1, steps=2)
DRAWN = Release("colours", "these tests")
COLOURS = Benchmark("colours", (Folder("D", "day", 30, DRAWN), Folder("N", "night", 30, DRAWN)))
METHODS = table_methods(COLOURS.name, BRIEF)


def draw(path, label, rng):
    "A noisy picture in the colour of class number `label`."
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(label).integers(0, 220, (2, 2, 3)).repeat(4, 0).repeat(4, 1)
    Image.fromarray((pixels + rng.integers(0, 30, pixels.shape)).astype(np.uint8)).save(path, "PNG")


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LBI_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory, own_cache):
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for folder in COLOURS.folders:
        for number in range(folder.size):
            draw(root / folder.name / f"class{number % 3}" / f"{number}.png", number % 3, rng)
    return root


def test_a_whole_table_and_its_sweeps(data, tmp_path):
    table = reproduce_table(COLOURS, data, tmp_path, protocol=BRIEF, seeds=[0])
    assert table.attrs == {"done": 24 * 2, "stale": 0, "failed": 0, "not run": 0}
    assert table.columns.name == "colours, brief protocol"
    assert list(table.index) == list(METHODS) and list(table) == ["D→N", "N→D", "Average"]
    stored = load_results(path := tmp_path / "colours-brief.jsonl")
    assert list(stored.method.unique()[:3]) == ["Full LBI", "Ablation 1", "Ablation 5"]
    assert stored.groupby("method").accuracy.mean().min() > 50  # chance is 33
    assert str(data) not in path.read_text()
    assert reproduce_table(COLOURS, "no data is needed now", tmp_path, protocol=BRIEF, seeds=[0]).equals(table)

    sweeps = reproduce_sweeps(data, tmp_path, protocol=BRIEF, benchmark=COLOURS, seeds=[0])
    assert sweeps.test["lam = 0.0005"] == sweeps.test["gamma = 1"] == table.Average["Full LBI"]
    assert len(load_results(path)) - len(stored) == (len(sweeps) - 2) * 2


def recording(method, models):
    "`method`, which also leaves each model that it fits in `models`."

    def fit(task, **settings):
        learn = method.fit(task, **settings)
        if isinstance(learn, Learner):
            models.append(torch.cat([parameter.detach().flatten() for parameter in learn.model.parameters()]))
        else:
            models.append(torch.tensor(learn(task.source)[:, None] == task.train.classes))
        return learn

    return method._replace(fit=fit)


def test_scrambled_test_labels_change_nothing_but_the_test_score(data, tmp_path, monkeypatch):
    def run(name):
        models = []
        methods = {label: recording(method, models) for label, method in METHODS.items()}
        return Comparison(COLOURS, methods, BRIEF, seeds=[0], tasks=["D→N"]).run(data, tmp_path / name), models

    def scrambled_task(*args):
        task, test = make_setup(*args)
        return task, test.relabel(np.roll(test.table.label.to_numpy(), 2))

    plain, plain_models = run("plain")
    monkeypatch.setattr(comparisons, "make_setup", scrambled_task)
    scrambled, scrambled_models = run("scrambled")
    assert len(plain_models) == len(METHODS)
    assert all(map(torch.equal, plain_models, scrambled_models))
    assert scrambled.valid.equals(plain.valid)
    assert scrambled.accuracy.mean() < 33 < plain.accuracy.mean()


def test_a_test_image_is_taken_out_of_the_source(data, tmp_path):
    for name in ("day", "night"):  # every source image is in the target too, under a name that sorts otherwise
        for file in (data / "day").rglob("*.png"):
            (folder := tmp_path / name / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / (file.name if name == "day" else f"{file.stem[::-1]}x.png"))
    task, test = make_setup(COLOURS, tmp_path, "D→N", PAPER, seed=0)
    assert 0 < len(task.source) < 18
    assert not set(task.source.digests) & set(test.digests)


def test_a_method_without_a_source_runs_once_for_each_target(data, tmp_path):
    three = COLOURS._replace(folders=(*COLOURS.folders, Folder("E", "day", 30, DRAWN)))
    results = Comparison(three, {"Ablation 1": METHODS["Ablation 1"]}, BRIEF, seeds=[0]).run(data, tmp_path / "r")
    assert (results.accuracy.count(), len(load_results(tmp_path / "r"))) == (6, 3)


def test_tuning_scores_no_test_image(data, tmp_path):
    Comparison(COLOURS, {"DAN-3": METHODS["DAN-3"]}, BRIEF, seeds=[0], tuning=True).run(data, tmp_path / "r")
    assert {"valid", "accuracy"} & set(load_results(tmp_path / "r")) == {"valid"}


def test_a_worker_gives_the_same_result_for_a_method_of_ones_own(data, tmp_path):
    fit_lbi = METHODS["Full LBI"].fit
    mine = {"Mine": Method(lambda task: fit_lbi(task)), "Broken": Method(lambda task: 1 / 0)}
    comparison = Comparison(COLOURS, mine, BRIEF._replace(steps=1, lrs=(1e-4, 1e-3)), tasks=["D→N"])
    with local_workers(1) as executor:
        there = comparison.run(data, tmp_path / "there", executor)
    columns = ["valid", "accuracy", "status"]
    assert there[columns].equals(comparison.run(data, tmp_path / "here")[columns])
    assert there.status.tolist() == ["done"] * 3 + ["failed"] * 3


def check_paper_protocol(task, name):
    "Two steps of the method `name`, the second at a tenth of the rates."
    protocol, method = task.protocol, table_methods("office31", task.protocol)[name]
    learn = method.fit(task, **method.settings)
    adam = getattr(learn.opt, "opt", learn.opt)  # fastai 2.8 wraps it
    assert type(adam) is torch.optim.Adam
    assert [(group["lr"], group["weight_decay"]) for group in adam.param_groups] == [(1e-5, 5e-4), (1e-4, 5e-4)]
    start = Backbone(protocol.arch, protocol.size).parameters()
    for trained, pretrained in zip(learn.model[0].parameters(), start, strict=True):
        assert 0.5e-4 < (trained.cpu() - pretrained).abs().max() < 1.2e-4  # Adam steps by its rate: 1e-4, then 1e-5
    if name == "Full LBI":
        assert (learn.learn_by_ignoring.weights[["a", "b"]].std() > 0).all()
    assert accuracy_on(learn, task.valid[[0, 1]]) in (0, 50, 100)


TWO_STEPS = PAPER._replace(bs=4, epochs=2, decay_at=1, steps=1)


@pytest.mark.parametrize("name", ["Full LBI", "Ablation 5", "DANN-2", "CDAN-3", "MME-1"])
def test_the_paper_protocol_on_small_images(data, name):
    protocol = TWO_STEPS._replace(arch="resnet18.tv_in1k", size=32)
    check_paper_protocol(make_setup(COLOURS, data, "D→N", protocol, seed=0)[0], name)


@needs_data
@pytest.mark.parametrize("name", ["Full LBI", "Ablation 1", "DAN-3"])
def test_the_paper_protocol_on_office31(name):
    check_paper_protocol(make_setup(OFFICE31, Path(DATA), "A→W", TWO_STEPS, seed=0)[0], name)


@needs_data
@pytest.mark.parametrize(
    ("benchmark", "lists", "chance"), [(IMAGECLEF, "imageclef", 100 / 12), (OFFICEHOME, "office_home", 100 / 65)]
)
def test_every_method_and_domain_on_the_real_list_files(tmp_path, own_cache, benchmark, lists, chance):
    rng = np.random.default_rng(0)
    (tmp_path / "list").mkdir()
    for listing in Path(DATA, "formats", lists).glob("*/*.txt"):
        shutil.copyfile(listing, tmp_path / "list" / listing.name)
        for item, label in pd.read_csv(listing, sep=" ", header=None).itertuples(index=False):
            draw(tmp_path / item.lstrip("/"), label, rng)
    protocol, tasks = BRIEF._replace(size=16, steps=8), benchmark.tasks[::4]
    comparison = Comparison(benchmark, table_methods(benchmark.name, protocol), protocol, seeds=[0], tasks=tasks)
    results = comparison.run(tmp_path, tmp_path / "results.jsonl")
    assert (results.status == "done").all() and len(results) == 24 * len(tasks)
    assert results.accuracy.min() > 3 * chance


@pytest.mark.parametrize("name, shots", [("office31", None), ("office31", 3), ("officecaltech", None)])
def test_no_stored_cell_is_stale_or_missing(name, shots):
    assert set(table_results(name, "", Path(__file__).parents[1] / "results", budget=0, shots=shots).status) == {"done"}
