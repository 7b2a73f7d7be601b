"""Both widgets in a real JupyterLab, and the report, in Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import blobs, colour_folders

from lbi_nb.data.domains import array_domain
from lbi_nb.fit.choices import read_choices
from lbi_nb.fit.fitting import fit_run
from lbi_nb.multisource.answers import read_answers
from lbi_nb.review.report import write_report

playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
expect = playwright.expect
expect.set_options(timeout=90_000)

MARKUP = "<img src=x onerror=alert(1)> $1 or $2"
WIDGETS = f"""
import numpy as np
from lbi_nb.data.reading import load_domain
from lbi_nb.multisource.amsat import AMSAT
from lbi_nb.review.labelling import LabellingPanel
from lbi_nb.review.reviewer import Reviewer

weights = load_domain("source").table.replace("red", {MARKUP!r}).assign(weight=np.arange(24) / 24, suggested="green")
X, domain = np.random.default_rng(0).normal(size=(12, 2)), ["shop"] * 5 + ["web"] * 5 + ["new"] * 2
al = AMSAT(X, None, domain, target="new", classes=["bad", "good"], path="answers.json")
display(Reviewer(weights, "review/choices.csv"), LabellingPanel(al, texts=[{MARKUP!r}] * 12, budget=3))
"""


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page, dialogs = browser.new_page(viewport={"width": 1400, "height": 1400}), []
        page.set_default_timeout(120_000)
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield page
        assert not dialogs
        browser.close()


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook that shows both widgets, served from `tmp_path` on a free local port."""
    colour_folders(tmp_path / "source")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(WIDGETS)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "widgets.ipynb")
    token, private = secrets.token_hex(), tmp_path / "jupyter"
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    folders = {f"JUPYTER_{name}_DIR": str(private) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | folders | {"JUPYTER_TOKEN": token}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            while not list(private.glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.2)
            port = json.loads(next(private.glob("jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/widgets.ipynb?token={token}"
        finally:
            server.terminate()


def choices_in(path):
    return read_choices(path)[["choice", "label"]].to_numpy().tolist()


def review(reviewer, path):
    """Mark, filter and jump, and leave a relabel half made."""
    cards = reviewer.locator(".widget-gridbox > .widget-vbox")
    expect(reviewer).to_contain_text(f"Page 1 of 2, 24 items. Choices so far: 0. Saving to {path}")
    expect(cards.first.locator("img")).to_have_js_property("naturalWidth", 32)
    cards.nth(0).locator("select").first.select_option("relabel")
    expect(cards.nth(0)).to_contain_text("Not saved until")
    assert not path.exists()
    cards.nth(0).locator("select").last.select_option(MARKUP)
    cards.nth(1).get_by_role("button", name="Accept green").click()
    expect(reviewer).to_contain_text("Choices so far: 2.")
    assert choices_in(path) == [["relabel", MARKUP], ["relabel", "green"]]

    reviewer.get_by_role("spinbutton").fill("2")
    reviewer.get_by_role("spinbutton").press("Enter")
    expect(cards.last.locator("figure")).to_contain_text(MARKUP)
    reviewer.locator("select", has_text="marked or not").select_option("marked")
    expect(reviewer).to_contain_text("Page 1 of 1, 2 items.")
    expect(cards.first.locator("select").last).to_have_value(MARKUP)


def disturb(reviewer, path):
    """Make a save fail, and edit the file behind the reviewer's back."""
    card = reviewer.locator(".widget-gridbox > .widget-vbox").first
    choice, stored = card.locator("select").first, path.read_text()
    (lock := path.with_name(f".{path.name}.lock")).unlink(missing_ok=True)
    lock.mkdir()  # unlike a read-only folder, this stops root too
    choice.select_option("ignore")
    expect(card).to_contain_text("NOT saved")
    expect(choice).to_have_value("relabel")
    assert path.read_text() == stored
    lock.rmdir()

    path.write_text(stored.replace("relabel", "kep", 1))
    expect(reviewer).to_contain_text("Row 2 of")
    expect(choice).to_be_disabled()
    path.write_text(stored.replace("relabel", "keep", 1))
    expect(choice).to_have_value("keep")


def label(panel, path):
    """Click twice, quickly and slowly, and skip an answered question."""
    expect(panel).to_contain_text(MARKUP)
    panel.get_by_role("button", name="good").dblclick()  # both clicks land before the kernel answers
    expect(panel).to_contain_text("1 labelled of 3")

    panel.page.add_style_tag(content=".lbi-answers { animation-play-state: paused !important }")
    panel.get_by_role("button", name="bad").dispatch_event("click")
    expect(panel).to_contain_text("2 labelled of 3")
    panel.get_by_role("button", name="bad").click(force=True)  # the next question is up, and its pause has not ended
    panel.page.add_style_tag(content=".lbi-answers { animation-play-state: running !important }")

    panel.get_by_role("button", name="Back").click()
    expect(panel).to_contain_text("You answered: bad")
    panel.get_by_role("button", name="Skip").click()
    expect(panel).not_to_contain_text("You answered")
    assert [answer.label for answer in read_answers(path)] == ["good", "bad"]
    panel.get_by_role("button", name="good").click()
    expect(panel).to_contain_text("3 labelled of 3. Done.")


def test_both_widgets_in_jupyterlab(lab, page, tmp_path):
    page.goto(lab)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    reviewer, panel = (page.locator(".jp-OutputArea-child:has(.widget-vbox)").nth(at) for at in range(2))
    review(reviewer, tmp_path / "review" / "choices.csv")
    disturb(reviewer, tmp_path / "review" / "choices.csv")
    label(panel, tmp_path / "answers.json")


def test_the_report_loads_nothing_and_keeps_names_as_text(page, tmp_path):
    names = np.array([MARKUP, "=1+1"])
    domains = [array_domain(x, names[y]) for x, y, _ in (blobs(100, 0, 0.3), blobs(20, 1), blobs(40, 2))]
    write_report(run := fit_run(*domains), report := tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    expect(page.locator("h1")).to_have_text(run.metrics["verdict"])
    expect(page.locator("body")).to_contain_text(MARKUP)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert requests == [report.as_uri()]
