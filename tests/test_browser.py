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

from lbi_nb.all import array_domain, fit_run, write_report
from lbi_nb.fit.choices import read_choices
from lbi_nb.multisource.answers import read_answers

playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
expect = playwright.expect
expect.set_options(timeout=90_000)

MARKUP = "<img src=x onerror=alert(1)> $1 or $2"
WIDGETS = f"""
import numpy as np
from lbi_nb.all import AMSAT, LabellingPanel, Reviewer, load_domain

weights = load_domain("source").table.assign(weight=np.arange(24) / 24).replace("red", {MARKUP!r})
X, domain = np.random.default_rng(0).normal(size=(12, 2)), ["shop"] * 5 + ["web"] * 5 + ["new"] * 2
al = AMSAT(X, None, domain, target="new", classes=["bad", "good"], path="answers.json")
display(Reviewer(weights), LabellingPanel(al, texts=[{MARKUP!r}] * 12, budget=2))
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


def test_both_widgets_in_jupyterlab(lab, page, tmp_path):
    page.goto(lab)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    reviewer, panel = (page.locator(".jp-OutputArea-child:has(.widget-vbox)").nth(at) for at in range(2))

    expect(reviewer).to_contain_text("Page 1 of 2, 24 items.")
    page.wait_for_function("document.querySelector('.widget-gridbox img')?.naturalWidth > 0")
    reviewer.locator(".widget-gridbox select").first.select_option("keep")
    expect(reviewer).to_contain_text("Choices so far: 1.")
    reviewer.locator("select").first.select_option(index=1)
    expect(reviewer).to_contain_text("Page 1 of 1, 8 items.")
    expect(reviewer.locator(".widget-gridbox")).to_contain_text(MARKUP)
    reviewer.locator("select").first.select_option(index=0)
    expect(reviewer.locator(".widget-gridbox select").first).to_have_value("keep")
    choices = read_choices(tmp_path / "choices.csv")
    assert choices.choice.tolist() == ["keep"] and choices.item.iloc[0].endswith("blue/0.png")

    for count, label in enumerate(["good", "bad"]):
        expect(panel).to_contain_text(f"{count} labelled of 2")
        expect(panel).to_contain_text(MARKUP)
        panel.get_by_role("button", name=label).click()
    expect(panel).to_contain_text("Done.")
    assert [answer.label for answer in read_answers(tmp_path / "answers.json")] == ["good", "bad"]
    page.screenshot(path=tmp_path / "widgets.png")


def test_the_report_loads_nothing_and_keeps_names_as_text(page, tmp_path):
    names = np.array([MARKUP, "=1+1"])
    domains = [array_domain(x, names[y]) for x, y, _ in (blobs(100, 0, 0.3), blobs(20, 1), blobs(40, 2))]
    write_report(run := fit_run(*domains, epochs=1), report := tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    expect(page.locator("h1")).to_have_text(run.metrics["verdict"])
    expect(page.locator("body")).to_contain_text(MARKUP)
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 5
    assert requests == [report.as_uri()]
