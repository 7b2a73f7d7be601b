"""The site is built from stored outputs, so the stored reference pages must be what the code would make today."""

import json
from pathlib import Path

import pytest

pytest.importorskip("nbdev")
FOLDER = Path(__file__).parents[1] / "nbs" / "03_reference"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the notebooks are absent")


@pytest.fixture(scope="module", params=["01_python.ipynb", "02_command.ipynb"])
def reference(request):
    "The stored page of a notebook, and the names that its code defines when it is run now."
    cells = json.loads((FOLDER / request.param).read_text(encoding="utf-8"))["cells"]
    code, names = [cell for cell in cells if cell["cell_type"] == "code"], {}
    for cell in code:
        exec("".join(cell["source"]), names)
    return "".join(line for output in code[-1]["outputs"] for line in output["data"]["text/markdown"]), names


def test_the_stored_page_matches_the_code(reference):
    stored, names = reference
    assert stored.splitlines() == names["page"].splitlines(), "Run the notebooks in nbs/03_reference, and save them."


def test_every_public_argument_has_a_description(reference):
    undescribed = reference[1]["undescribed"]
    assert not undescribed, f"Add a comment or a help text to: {', '.join(undescribed)}"
