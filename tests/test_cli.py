"""The lbi command, as a user types it."""

import json
import os
import shutil
import subprocess
import sys
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, colour_folders

from lbi_nb.all import k_shot, load_domain, load_run
from lbi_nb.cli import main

SMALL = ["--arch", "resnet18.tv_in1k", "--size", "32", "--epochs", "1"]
WITHOUT_FASTAI = "import sys; sys.modules['fastai'] = None; from lbi_nb.cli import main; sys.exit(main())"


@pytest.fixture
def lbi(capsys, tmp_path, monkeypatch):
    """Run the command in `tmp_path`; returns what it printed, or its one line of error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        printed = capsys.readouterr()
        assert not status or (printed.err.startswith("lbi: error: ") and printed.err.count("\n") == 1)
        return printed.err if status else printed.out

    return run


@pytest.fixture
def folders(tmp_path):
    colour_folders(tmp_path / "source", ("blue", "green", "Red"), n=12, seed=1)
    (tmp_path / "source/blue/0.png").rename(tmp_path / "source/Red/blue.png")
    colour_folders(tmp_path / "target", n=5)
    colour_folders(tmp_path / "test", n=3, seed=2)


def test_help_does_not_import_torch():
    code = (
        "import sys; from lbi_nb.cli import make_parser; make_parser().format_help(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("mode", ["--frozen", "--full"])
def test_fit_then_predict_in_a_new_process(lbi, folders, mode):
    assert "Learning by Ignoring" in lbi(
        "fit", "source", "--target", "target", "--test", "test", "--out", "run", mode, *SMALL
    )
    weights = pd.read_csv("run/weights.csv")
    assert list(weights)[:4] == ["item", "source", "label", "weight"] and len(weights) == 36
    assert weights.item[weights.weight.idxmin()].endswith("blue.png")
    assert not pd.read_csv("run/cleaned.csv").path.str.endswith("blue.png").any()
    assert set(json.loads(Path("run/metrics.json").read_text())["accuracy"]) == {"lbi", "target_only", "all_source"}
    assert os.getcwd() not in Path("run/report.html").read_text(encoding="utf-8")

    shutil.rmtree("source")
    shutil.rmtree("target")
    command = [sys.executable, "-c", WITHOUT_FASTAI, "predict", "run", "test/red", "test/blue/0.png"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert pd.read_csv(StringIO(printed)).label.tolist() == ["red", "red", "red", "blue"]


def test_a_frozen_fit_of_images_needs_no_fastai(lbi, folders):
    subprocess.run([sys.executable, "-c", WITHOUT_FASTAI, "fit", "source", "--out", "run", *SMALL], check=True)
    assert len(load_run("run").weights) == 36


def test_a_scheduler_embeds_the_images(lbi, folders, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("LBI_CACHE", str(tmp_path / "empty cache"))
    with distributed.LocalCluster(1, threads_per_worker=1, processes=False, dashboard_address=None) as cluster:
        lbi("fit", "source", "--out", "run", "--scheduler", cluster.scheduler_address, *SMALL)
        assert cluster.scheduler.n_tasks > 0


def test_embeddings_choices_and_seeds(lbi):
    for name, (x, y, _) in {"source": blobs(100, 0, 0.3), "target": blobs(20, 1), "test": blobs(40, 2)}.items():
        np.savez(name, features=x, labels=np.array(["=1+1", "007"])[y])
    np.savez("scrambled", features=np.load("test.npz")["features"], labels=["007"] * 20 + ["=1+1"] * 20)
    fit = ["fit", "source.npz", "--target", "target.npz", "--epochs", 1]
    lbi(*fit, "--test", "test.npz", "--out", "first")
    lbi(*fit, "--test", "scrambled.npz", "--out", "second")
    for file in ("weights.csv", "model.safetensors"):  # the same seed, and test labels steer nothing
        assert Path("first", file).read_bytes() == Path("second", file).read_bytes()
    assert ",=1+1" not in Path("first/weights.csv").read_text() + lbi("predict", "first", "test.npz")

    worst, *_, best = load_run("first").weights.sort_values("weight").item
    Path("choices.csv").write_text(f"Item;Choice\n{worst};Keep\n{best};ignore\n")
    assert "cross-validation" in lbi(*fit, "--choices", "choices.csv", "--out", "third")
    third = load_run("third")
    assert third.weights.set_index("item").weight[[worst, best]].tolist() == [1, 0]
    assert third.metrics["test_items"] == 20


def save_blobs(name, n, seed):
    x, y, _ = blobs(n, seed)
    np.savez(name, features=x, labels=np.array(["no", "yes"])[y])
    return pd.DataFrame(x.numpy()).add_prefix("x").assign(verdict=np.array(["no", "yes"])[y])


def test_a_fit_on_embeddings_and_its_predictions_import_nothing_heavy(lbi):
    for seed, name in enumerate(["source", "target", "pool"]):
        save_blobs(name, 40, seed)
    code = """
import sys
from lbi_nb.cli import main
for line in "fit source.npz --target target.npz --unlabelled pool.npz --out run", "predict run pool.npz", "ask run":
    assert main(line.split()) == 0
heavy = {"fastai", "torch", "timm", "sklearn", "matplotlib", "seaborn", "ipywidgets", "scipy.stats"} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    table = pd.read_csv(StringIO(lbi("predict", "run", "pool.npz", "--proba")))
    assert list(table) == ["item", "label", "probability", "no", "yes"]
    np.testing.assert_allclose(table.no + table.yes, 1, atol=1e-5)
    np.testing.assert_allclose(table.probability, pd.read_csv("run/predictions.csv").probability, atol=1e-5)


@pytest.mark.parametrize("kind", ["embeddings", "table", "text", "images"])
def test_answered_questions_become_target_labels(lbi, folders, kind):
    names, options = {"source": "source", "target": "target", "pool": "test"}, SMALL
    if kind != "images":
        names = {name: f"{name}.{'npz' if kind == 'embeddings' else 'csv'}" for name in names}
        options = {"table": ["--label", "verdict"], "text": ["--text", "body", "--arch", "words"]}.get(kind, [])
        for seed, name in enumerate(names):
            table = save_blobs(name, 30, seed)
            words = [" ".join(f"w{at}s{int(3 * value)}" for at, value in enumerate(row[:-1])) for row in table.values]
            table = pd.DataFrame({"body": words, "label": table.verdict}) if kind == "text" else table
            table.to_csv(f"{name}.csv", index=False)
    fit = ["fit", names["source"], *options, "--unlabelled", names["pool"], "--target", names["target"]]
    lbi(*fit, "--out", "first")
    asked = pd.read_csv(StringIO(lbi("ask", "first", "-n", 3)))
    assert list(asked)[:3] == ["item", "label", "likely"] and len(asked) == 3 and asked.label.isna().all()

    Path("answers").mkdir()
    asked.assign(label=[*asked.likely[:2], None]).to_csv("answers/round1.csv", index=False)
    lbi(*fit, "answers/round1.csv", "--out", "second")
    first, second = load_run("first"), load_run("second")
    assert second.metrics["counts"]["target"] == first.metrics["counts"]["target"] + 2
    assert list(second.predictions.item) == list(first.predictions.item[~first.predictions.item.isin(asked.item[:2])])


def test_a_mistake_is_one_line_and_writes_nothing(lbi, folders):
    def fails(*arguments, source="source", target="target"):
        return lbi("fit", source, "--target", target, "--out", "run", *SMALL, *arguments, status=1)

    assert "gone does not exist" in fails(source="gone")
    assert "has no class" in fails(target="target/red")
    assert "no model named" in fails("--arch", "resnet19")
    assert "Cannot read" in fails("--choices", "gone.csv")
    assert "nothing is left" in fails("--test", "target")
    assert "two classes" in fails(target=colour_folders(Path("one"), ["red"]))
    assert "one timm backbone" in fails("--full", "--arch", "resnet34")
    Path("source/green/cut.jpg").write_bytes(b"\xff\xd8")
    Path("target/red/empty.png").touch()
    message = fails()
    assert "cut.jpg" in message and "empty.png" in message
    assert not Path("run").exists()

    Path("run").mkdir()
    Path("run/weights.csv").write_text("mine")
    assert "already holds weights.csv" in fails()
    assert Path("run/weights.csv").read_text() == "mine"


def test_reproduce_reads_stored_results_without_the_data(lbi):
    assert "not run" in lbi("reproduce", "imageclef", "--data", ".", "--budget", 0)
    assert "Get the images from" in lbi("reproduce", "ignoring", "--data", ".", status=1)


@pytest.mark.skipif("LBI_DATA" not in os.environ, reason="needs Office-31")
def test_office31(lbi):
    office = Path(os.environ["LBI_DATA"]) / "office31"
    options = ["--out", "run", "--frozen", "--arch", "resnet18.tv_in1k", "--size", 64]
    for name, part in zip(("target", "test"), k_shot(load_domain(office / "webcam"), 1), strict=True):
        part.table.to_csv(f"{name}.csv", index=False)
    lbi("fit", office / "dslr", "--target", "target.csv", "--test", "test.csv", *options)
    metrics = load_run("run").metrics
    assert metrics["verdict"] == "The source helped." and metrics["accuracy"]["lbi"] > 0.6


def test_a_scheduler_embeds_the_images_and_the_run_is_the_same(lbi, folders, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    fit = ["fit", "source", "--target", "target", "--arch", "resnet18.tv_in1k", "--size", 32]
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(local_directory=tmp_path, **options) as cluster:
        monkeypatch.setenv("LBI_CACHE", str(tmp_path / "first"))
        lbi(*fit, "--scheduler", cluster.scheduler_address, "--out", "spread")
        assert cluster.scheduler.n_tasks > 0
    monkeypatch.setenv("LBI_CACHE", str(tmp_path / "second"))
    lbi(*fit, "--out", "here")
    spread, here = (load_run(name).weights for name in ("spread", "here"))
    assert spread.keep.equals(here.keep) and (spread.weight - here.weight).abs().max() < 1e-3
