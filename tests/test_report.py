"""The report on each verdict and kind of data, and the commands that it advises."""

import html
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, learner, loader

from lbi_nb.cli import main
from lbi_nb.data.reading import load_domain
from lbi_nb.data.sheets import read_table
from lbi_nb.data.storage import InputError
from lbi_nb.fit.choices import apply_choices
from lbi_nb.fit.runs import load_run
from lbi_nb.fit.verdict import Outcome, verdict
from lbi_nb.ignoring.callback import LearnByIgnoring
from lbi_nb.review.advice import next_steps
from lbi_nb.review.labelling import LabellingPanel
from lbi_nb.review.report import report_html, write_report
from lbi_nb.review.reviewer import Reviewer


def rows(n, seed):
    """Three kinds of part that are easy to tell apart."""
    rng, kind = np.random.default_rng(seed), np.arange(n) % 3
    width, height = (rng.normal(8 * (kind == at), 1).round(3) for at in range(2))
    return pd.DataFrame({"width": width, "height": height, "label": np.array(["bolt", "nut", "<pin>"])[kind]})


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run of the command, in which the second source calls every bolt a nut, and the reverse."""
    monkeypatch.chdir(tmp_path)
    tables = {"good shop": rows(90, 0), "bad": rows(60, 1).replace({"bolt": "nut", "nut": "bolt"}), "mine": rows(15, 2)}
    for name, table in (tables | {"new": rows(30, 3).drop(columns="label")}).items():
        table.to_csv(f"{name}.csv", index=False)
    assert main(shlex.split("fit 'good shop.csv' bad.csv --target mine.csv --unlabelled new.csv --out run")) == 0
    return load_run("run")


def test_the_report_names_the_swap_and_shows_the_rows(run):
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page == report_html(run) and "<pin>" not in page
    row = run.weights.weight.idxmin()
    shown = [f"width {run.source.cells.width[row]}", run.weights.item[row], "Your nut is their bolt (20 items in bad)"]
    assert not [text for text in [*shown, "good shop, bad", "frozen features"] if text not in words(page)]


def test_the_advice_on_every_verdict_can_be_pasted(run, capsys):
    runs = [replace(run, metrics=run.metrics | verdict(outcome)) for outcome in get_args(Outcome)]
    commands = dict.fromkeys(command for each in runs for step in next_steps(each) for command in step.commands)
    assert len(commands) >= 7
    for number, command in enumerate(commands):
        if not command.startswith("lbi"):
            eval(command.split("; ")[1]).cards.children[0].accept.click()
            continue
        command, _, file = command.replace("run-2", f"run-{number}").partition(" > ")
        capsys.readouterr()
        assert main(shlex.split(command.replace("NEW_ITEMS", "new.csv").replace("OTHER_SOURCE", "bad.csv"))[1:]) == 0
        if file:  # answer one question of the list in the panel
            Path(file).write_text(asked := capsys.readouterr().out)
            LabellingPanel(run, path=file).labels[1].click()
            assert read_table(file).label.tolist() == ["bolt"] + [""] * (len(asked.splitlines()) - 2)


def test_a_regression_is_reviewed_and_labelled_with_numbers(run):
    for name in ("good shop", "mine"):
        table = pd.read_csv(f"{name}.csv")
        table.assign(label=(3 * table.width).round(2)).to_csv(f"{name}.csv", index=False)
    fit = shlex.split("fit 'good shop.csv' --unlabelled new.csv --task regression --target mine.csv")
    assert main([*fit, "--out", "first"]) == 0
    assert Path("first/report.html").read_text(encoding="utf-8").count('class="dot"') >= 15

    [card, *_] = Reviewer(first := load_run("first")).cards.children
    card.choice.value, card.label.value = "relabel", "1.25"
    panel = LabellingPanel(first)
    for text in ("two", "2.5"):
        box, save = panel.labels
        box.value = text
        save.click()
    assert read_table("answers.csv").label.tolist() == ["2.5"]
    assert main([*fit, "answers.csv", "--choices", "choices.csv", "--out", "second"]) == 0
    assert load_run("second").metrics["counts"]["target"] == 16
    assert apply_choices(load_domain("good shop.csv"), "choices.csv")[0].table.label[card.row] == "1.25"


@pytest.mark.parametrize("name", ["embeddings", "images", "small_cnn"])
def test_a_format_1_run_has_a_report_and_a_reviewer(name, tmp_path):
    old = load_run(Path(__file__).parent / "format1" / "runs" / name)
    page = words(report_html(old))
    assert old.metrics["verdict"] in page and f"{old.metrics['accuracy']['lbi']:.1%}" in page
    assert "It used the three-level step" in page
    assert f"{len(old.weights):,} items" in Reviewer(old, tmp_path / "choices.csv").status.value


def test_the_report_imports_nothing_heavy():
    code = "import sys, lbi_nb.review.report; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "jinja2" in loaded and not {"torch", "matplotlib", "seaborn", "sklearn", "ipywidgets"} & set(loaded)


def test_a_callback_has_a_report_once_it_has_trained(tmp_path):
    learn, path = learner(cb := LearnByIgnoring(loader(*blobs(100, 0, flipped=0.3)))), tmp_path / "report.html"
    for wrong, message in ((cb, "no weights until"), (learn, "not a Learner")):
        with pytest.raises(InputError, match=message):
            write_report(wrong, path)
    learn.fit(2, 1e-2)
    write_report(cb, path)
    page, ignored = words(path.read_text()), (~cb.weights.keep).sum()
    assert ignored > 20 and f"{ignored} of 100 source items are ignored" in page and "wrong label" in page
    assert "weights.csv" not in page and "lbi fit" not in page
