"""The built site, which `make docs` checks with this file."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

bs4 = pytest.importorskip("bs4")
pytestmark = pytest.mark.skipif("LBI_SITE" not in os.environ, reason="make docs runs it")


@pytest.fixture(scope="module")
def pages():
    files = Path(os.environ["LBI_SITE"]).resolve().glob("*.html")
    return {file: bs4.BeautifulSoup(file.read_bytes(), "html.parser") for file in files}


def test_every_notebook_has_a_page_in_the_sidebar(pages):
    start = next(page for file, page in pages.items() if file.name == "index.html")
    listed = {Path(link["href"]).name for link in start.select("#quarto-sidebar a[href]")}
    assert listed == {file.name for file in pages}
    assert len(pages) == len(list((Path(__file__).parents[1] / "nbs").glob("*.ipynb")))


def test_every_link_within_the_site_arrives(pages):
    anchors, broken = {file: {"", *(tag["id"] for tag in page.select("[id]"))} for file, page in pages.items()}, []
    for file, page in pages.items():
        for link in {tag.get("href") or tag["src"] for tag in page.select("main a[href], main img[src]")}:
            if not (url := urlsplit(link)).scheme:
                target = (file.parent / unquote(url.path)).resolve() if url.path else file
                if not target.is_file() or unquote(url.fragment) not in anchors.get(target, {""}):
                    broken.append((file.name, link))
    assert not broken


def test_no_page_shows_debris(pages):
    debris = re.compile(r"/(?:home|root|work|tmp|Users)/|Warning:|it/s\]|█|\x1b|model_id")
    outputs = [(file.name, output) for file, page in pages.items() for output in page.select(".cell-output")]
    assert outputs and not [name for name, output in outputs if debris.search(output.text) or output.progress]
    assert not [file.name for file, page in pages.items() if page.select("span.math")]  # TeX that did not convert
