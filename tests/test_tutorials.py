"""A tutorial survives being used: answered, run again and restarted."""

import json
from pathlib import Path

from lbi_nb.multisource.answers import read_answers

TUTORIALS = Path(__file__).parents[1] / "nbs" / "00_tutorials"


def run_cells(name, variables, having=""):
    for cell in json.loads((TUTORIALS / name).read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code" and having in (code := "".join(cell["source"])):
            exec(code, variables)
    return variables


def test_the_labelling_tutorial_keeps_the_readers_answers_and_no_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = run_cells("04_what_to_label.ipynb", {})
    for label in (0, 1, 1):
        first["panel"].labels[label].click()
    run_cells("04_what_to_label.ipynb", first, having="resumed = ")

    restarted = run_cells("04_what_to_label.ipynb", {})
    assert "3 labelled of 20" in restarted["panel"].status.value
    stored = read_answers(tmp_path / "_my_work" / "answers.json")
    assert [answer.label for answer in stored] == ["negative", "positive", "positive"]
