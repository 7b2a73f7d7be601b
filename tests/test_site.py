"""The built site, which `make docs` checks with this file."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

bs4 = pytest.importorskip("bs4")
pytestmark = pytest.mark.skipif("LBI_SITE" not in os.environ, reason="make docs runs it")
SITE, NOTEBOOKS = Path(os.environ.get("LBI_SITE", "")).resolve(), Path(__file__).parents[1] / "nbs"


@pytest.fixture(scope="module")
def pages():
    return {file: bs4.BeautifulSoup(file.read_bytes(), "html.parser") for file in SITE.rglob("*.html")}


def test_every_notebook_has_a_page_in_the_sidebar(pages):
    listed = {SITE / link["href"] for link in pages[SITE / "index.html"].select("#quarto-sidebar a.sidebar-link[href]")}
    assert listed == set(pages)
    assert len(pages) == len([NOTEBOOKS / "index.ipynb", *NOTEBOOKS.glob("[0-9]*/*.ipynb")])


def test_every_link_within_the_site_arrives(pages):
    anchors, broken = {file: {"", *(tag["id"] for tag in page.select("[id]"))} for file, page in pages.items()}, []
    for file, page in pages.items():
        for link in {tag.get("href") or tag["src"] for tag in page.select("main a[href], main img[src]")}:
            if not (url := urlsplit(link)).scheme:
                target = (file.parent / unquote(url.path)).resolve() if url.path else file
                if not target.is_file() or unquote(url.fragment) not in anchors.get(target, {""}):
                    broken.append((file.name, link))
    assert not broken


def test_no_page_loads_anything_from_elsewhere(pages):
    loaded = [tag for page in pages.values() for tag in page.select("[src], link[rel=stylesheet]")]
    assert loaded and not {link for tag in loaded if urlsplit(link := tag.get("src") or tag["href"]).netloc}
    remote = re.compile(r"""(@import|url\()\s*["']?(https?:)?//""")
    assert not [file.name for file in SITE.rglob("*.css") if remote.search(file.read_text(encoding="utf-8"))]


def test_no_page_shows_debris(pages):
    debris = re.compile(r"/(?:home|root|work|tmp|Users)/|Warning:|it/s\]|█|\x1b|model_id")
    outputs = [(file.name, output) for file, page in pages.items() for output in page.select(".cell-output")]
    assert outputs and not [name for name, output in outputs if debris.search(output.text) or output.progress]
    assert not [file.name for file, page in pages.items() if page.select("span.math")]  # TeX that did not convert
