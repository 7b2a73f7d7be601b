"AMSAT's bookkeeping: no row twice, no label lost, no input changed."

import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbi_nb.data.storage import InputError
from lbi_nb.data.synthetic import gaussian_sources
from lbi_nb.multisource.amsat import AMSAT
from lbi_nb.multisource.sampling import STRATEGIES

data = gaussian_sources([0.5, 1, 2], rows=8, columns=3)
SOURCE_ROWS = set(range(24))


def job(y=None, **options):
    return AMSAT(data.X, y, data.domain, "target", **options)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    st.sampled_from(list(STRATEGIES)),
    st.lists(st.tuples(st.sampled_from(["ask", "tell", "skip", "correct", "resume"]), st.integers(0, 9)), min_size=15),
)
def test_any_sequence_of_steps_keeps_the_books(strategy, steps):
    with tempfile.TemporaryDirectory() as folder:
        options = {"strategy": strategy, "path": Path(folder) / "answers.json"}
        al, answers, waiting = job(**options), {}, []
        for step, number in steps:
            if step == "ask":
                free, asked = SOURCE_ROWS - set(answers) - set(waiting), al.ask(number)
                assert set(asked) <= free and len(set(asked)) == len(asked) == min(number, len(free))
                waiting += asked
            elif step == "tell":
                rows, waiting = waiting[:number], waiting[number:]
                answers |= {row: "cba"[row % 3] for row in rows}
                al.tell(rows, [answers[row] for row in rows])
            elif step == "skip" and waiting:
                answers[waiting[-1]] = None
                al.skip(waiting.pop())
            elif step == "correct" and answers:
                answers[row := list(answers)[number % len(answers)]] = "b"
                al.tell(row, "b")
            elif step == "resume":
                al, waiting = job(**options), []
            assert al.pending == waiting
            assert al.y.tolist() == [answers.get(row) for row in range(32)]
            al.R_  # noqa: B018 (fills the caches that a later step must clear)
        np.testing.assert_allclose(al.R_, job(al.y, classes=al.classes).R_)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ten_candidates_at_two_positions(strategy):
    X = np.tile([[0.0], [1.0]], (7, 1))
    y, domain = np.array([0, 1] + [np.nan] * 12), ["big"] * 11 + ["small"] + ["new"] * 2
    before = X.copy(), y.copy()
    al = AMSAT(X, y, domain, "new", strategy=strategy)
    first = al.ask(6)
    al.tell(first, [row % 2 for row in first])
    assert len(set(first)) == 6
    assert sorted(first + al.ask(99)) == list(range(2, 12))
    assert al.ask() is None and al.ask(3) == []
    np.testing.assert_equal((X, y), before)


def test_the_row_is_the_one_of_equation_8():
    made = gaussian_sources([2], rows=100)
    y = np.where(np.arange(200) < 30, made.y, np.nan)
    al = AMSAT(made.X, y, made.domain, "target")
    margin, alpha = abs(al.committee.model(0).decision_function(made.X[30:100])), al.committee.alpha[30:100]
    assert al.ask(10) == list(30 + np.argsort(-alpha / (1 + np.exp(2 * margin)))[:10])


def test_two_copies_of_a_job_lose_no_label(tmp_path):
    first, second = job(path=tmp_path / "a.json"), job(path=tmp_path / "a.json")
    first.tell(0, "x")
    second.tell(1, "y")
    first.tell(2, "x")
    assert job(path=tmp_path / "a.json").y[:4].tolist() == ["x", "y", "x", None]


def test_two_jobs_are_not_asked_the_same_rows_while_both_live(tmp_path):
    first, second = job(path=tmp_path / "new" / "a.json"), job(path=tmp_path / "new" / "a.json")
    mine = first.ask(10)
    first.tell(mine[0], "x")
    assert sorted(mine + second.ask(99)) == sorted(SOURCE_ROWS)
    assert pickle.loads(pickle.dumps(second)).ask() is None
    del first
    assert sorted(second.ask(99)) == sorted(mine[1:])


WORKER = """
import sys
from lbi_nb.data.synthetic import gaussian_sources
from lbi_nb.multisource.amsat import AMSAT
data = gaussian_sources([0.5, 1, 2], rows=40, columns=3)
al = AMSAT(data.X, None, data.domain, "target", path=sys.argv[1])
print(al.ask(), flush=True)  # never answered
sys.stdin.readline()
for _ in range(40):
    al.tell(row := al.ask(), data.y[row])
    print(row, flush=True)
sys.stdin.readline()
"""


def test_two_processes_lose_no_answer_and_a_killed_one_gives_its_rows_back(tmp_path):
    command, pipes = [sys.executable, "-c", WORKER, tmp_path / "a.json"], {"stdin": -1, "stdout": -1, "text": True}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        held = [int(worker.stdout.readline()) for worker in (first, second)]
        for worker in (first, second):
            print(file=worker.stdin, flush=True)
        told = [int(worker.stdout.readline()) for worker in (first, second) for _ in range(40)]
        first.kill(), second.kill()
    made = gaussian_sources([0.5, 1, 2], rows=40, columns=3)
    al = AMSAT(made.X, None, made.domain, "target", path=tmp_path / "a.json")
    assert len(set(told + held)) == 82 and al.y[told].tolist() == made.y[told].tolist()
    assert sorted(al.ask(999) + told) == list(range(120))


def test_a_skip_erases_no_label(tmp_path):
    first, second = job(path=tmp_path / "a.json"), job(path=tmp_path / "a.json")
    row = second.ask()
    first.tell(row, "x")
    second.skip(row)
    first.skip(row)
    assert second.pending == [] and job(path=tmp_path / "a.json").y[row] == "x"


def test_answers_of_format_1_still_open(tmp_path):
    al = job(path=shutil.copy(Path(__file__).parent / "format1" / "answers.json", tmp_path))
    assert len(al.answers) == 7 and pd.Series(al.y).dropna().to_dict() == {0: "mug", 9: "mug", 10: "pen"}
    assert al.ask(3) == [23, 14, 11]  # as the release that wrote the file did
    al.tell(23, "pen")
    assert job(path=al.path).answers == al.answers


def test_predict_takes_columns_by_name():
    frame = pd.DataFrame(data.X, columns=["a", "b", "c"])
    al = AMSAT(frame, np.where(data.domain == "target", np.nan, data.y), data.domain, "target")
    assert al.predict(frame[["c", "a", "b"]].assign(note="x")).tolist() == al.predict(data.X).tolist()
    with pytest.raises(InputError, match="lacks the column 'c'"):
        al.predict(frame.rename(columns={"c": "d"}))


@pytest.mark.parametrize("known, classes", [([], None), ([1], [0, 1]), ([0], None), ([1, 2], None)])
def test_rows_marked_minus_one_are_asked(known, classes):
    al = job(np.r_[known, np.full(32 - len(known), -1)], classes=classes)
    assert -1 not in al.classes and len(al.ask(99)) == 24 - len(known)


def test_save_and_resume_without_a_path(tmp_path):
    al = job()
    al.tell(np.int64(3), np.bool_(True))
    al.save(tmp_path / "a.json")
    assert job(path=tmp_path / "a.json").y[3] is True
    with pytest.raises(InputError, match="would lose"):
        job().save(tmp_path / "a.json")
    with pytest.raises(InputError, match="other data"):
        AMSAT(data.X[::-1], None, data.domain, "target", path=tmp_path / "a.json")


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1}', '{"format_version": 1, "answers": [{}]}'])
def test_a_foreign_file_is_refused_and_left_whole(tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match="a.json"):
        job(path=path)
    assert path.read_text() == content


@pytest.mark.parametrize(
    "row, label, cause",
    [
        (24, 0, "in the target"),
        (-1, 0, "not a row number"),
        (None, 0, "not a row number"),
        (1, None, "use skip"),
        (1, "0", "mix text and numbers"),
        (1, 0.5, "continuous"),
        ([1, 2], [0], "one label for each row"),
        ([1, 24], [0, 0], "in the target"),
    ],
)
def test_a_refused_answer_changes_nothing(tmp_path, row, label, cause):
    al = job(path=tmp_path / "a.json")
    al.tell(0, 1)
    with pytest.raises(InputError, match=cause):
        al.tell(row, label)
    assert al.y.tolist() == job(path=tmp_path / "a.json").y.tolist() == [1] + [None] * 31
