"""The built site, which `make docs` checks with this file."""

import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

bs4 = pytest.importorskip("bs4")
pytestmark = pytest.mark.skipif("LBI_SITE" not in os.environ, reason="make docs runs it")
SITE, NOTEBOOKS = Path(os.environ.get("LBI_SITE", "")).resolve(), Path(__file__).parents[1] / "nbs"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def pages():
    return {file: bs4.BeautifulSoup(file.read_bytes(), "html.parser") for file in SITE.rglob("*.html")}


def arrivals(file, links):
    return {(file.parent / link["href"]).resolve() for link in links}


def test_every_notebook_can_be_reached_by_the_menu_and_a_sidebar(pages):
    home = SITE / "index.html"
    parts = arrivals(home, pages[home].select(".navbar a[href$='.html']"))
    assert set().union(*(arrivals(part, pages[part].select("a.sidebar-link[href]")) for part in parts)) == set(pages)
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
    debris = re.compile(r"/(?:home|root|work|tmp|Users)/|Warning:|it/s\]|█|\x1b|model_id|\(children=")
    outputs = [(file.name, output) for file, page in pages.items() for output in page.select(".cell-output")]
    assert outputs and not [name for name, output in outputs if debris.search(output.text) or output.progress]
    assert not [file.name for file, page in pages.items() if page.select("span.math")]  # TeX that did not convert


def test_every_figure_has_alt_text(pages):
    figures = [(file.name, image) for file, page in pages.items() for image in page.select("main img.img-fluid")]
    undescribed = [name for name, image in figures if not image.get("alt")]
    assert figures
    assert not undescribed, f'Add `#| fig-alt: "..."` to the cells that draw on {undescribed}'


def test_the_search_shows_no_tex():
    entries = json.loads((SITE / "search.json").read_text(encoding="utf-8"))
    tex = re.compile(r"\\(?:sum|frac|nabla|lVert|text|operatorname)[_ {]|\$\$")
    assert any("∑" in entry["text"] for entry in entries)
    assert not {entry["href"] for entry in entries if tex.search(entry["text"])}


# Loading a page takes far longer than laying it out, so each page's body is put into one that is loaded already.
TOO_WIDE = """([html, selector]) => {
    document.body.replaceWith(new DOMParser().parseFromString(html, "text/html").body);
    const edge = document.querySelector("main").getBoundingClientRect().right;
    const cut = element => element.scrollWidth > element.clientWidth + 1
        || element.getBoundingClientRect().right > edge + 1;
    const found = selector ? [...document.querySelectorAll(selector)].filter(cut) : [];
    if (document.documentElement.scrollWidth > innerWidth) found.push(document.querySelector("h1"));
    return found.map(element => element.tagName + " " + element.textContent.replace(/\\s+/g, " ").slice(0, 60));
}"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_no_table_or_formula_is_cut_at_1280_px_and_no_page_scrolls_sideways_on_a_phone(pages):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        tab, too_wide = browser.new_page(java_script_enabled=False), []
        tab.goto((SITE / "30_kernel" / "mmd.html").as_uri())
        for width, selector in ((1280, "main table, main math[display=block]"), (390, "")):
            tab.set_viewport_size({"width": width, "height": 800})
            wide_table = '<main><h1>Wide</h1><table style="min-width: 2000px"><td>1</td></table></main>'
            assert tab.evaluate(TOO_WIDE, [wide_table, selector])
            for file in sorted(file for file in pages if not selector or pages[file].select_one(selector)):
                found = tab.evaluate(TOO_WIDE, [file.read_text(encoding="utf-8"), selector])
                too_wide += [f"{file.name} at {width} px: {what}" for what in found]
        browser.close()
    assert not too_wide, "\n".join(too_wide)
