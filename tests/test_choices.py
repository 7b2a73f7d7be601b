"""Choices files: after the data has moved, from format 1, and with several writers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import colour_folders

from lbi_nb.data.domains import array_domain
from lbi_nb.data.reading import load_domain
from lbi_nb.data.storage import InputError
from lbi_nb.fit.choices import ChoicesFile, apply_choices, read_choices

FORMAT_1 = Path(__file__).parent / "format1" / "choices.csv"


@pytest.fixture
def folders(tmp_path):
    """Two sources with the same file names, and different pictures."""
    return [colour_folders(tmp_path / name, n=2, seed=seed) for seed, name in enumerate(["web", "shop"])]


def applied(sources, choices):
    source, pinned = apply_choices(load_domain(sources), choices)
    rows = source.table.assign(pinned=pinned).dropna()
    return {"/".join(Path(row.item).parts[-3:]): (row.label, row.pinned) for row in rows.itertuples()}


def test_format_1_choices_apply_after_a_move_and_can_be_changed(folders, tmp_path):
    made = {"web/red/0.png": ("red", 0), "shop/red/0.png": ("red", 1), "web/blue/1.png": ("green", 1)}
    assert applied(folders, FORMAT_1) == made
    file = ChoicesFile(shutil.copy(FORMAT_1, tmp_path), source := load_domain(folders))
    file.save(source.table.item.tolist().index(str(folders[0] / "red/0.png")), "keep")
    assert applied(folders, file.path) == made | {"web/red/0.png": ("red", 1)}


def test_only_a_fingerprint_settles_two_renamed_folders(folders, tmp_path):
    ChoicesFile(tmp_path / "choices.csv", load_domain(folders)).save(0, "ignore")
    renamed = [folder.rename(tmp_path / name) for folder, name in zip(folders, "ba", strict=True)]
    assert applied(renamed, tmp_path / "choices.csv") == {"b/blue/0.png": ("blue", 0)}
    with pytest.raises(InputError, match="could mean .*a/red/0.png or .*b/red/0.png"):
        applied(renamed, FORMAT_1)


def test_a_path_may_start_from_the_folder_of_the_file(folders):
    (path := folders[1] / "choices.txt").write_text("path,choice\nred/1.png,ignore\n")
    assert applied(folders, path) == {"shop/red/1.png": ("red", 0)}


def test_a_copy_takes_the_choices_and_other_pictures_of_the_same_names_do_not(folders, tmp_path):
    (path := tmp_path / "choices.csv").write_text(f"item,choice\n{folders[0] / 'red/0.png'},ignore\n")
    assert applied(shutil.copytree(folders[0], tmp_path / "copy"), path) == {"copy/red/0.png": ("red", 0)}
    with pytest.raises(InputError, match="names no source item"):
        applied(folders[1], path)


def test_writers_at_once_lose_no_choice_and_no_comment(tmp_path):
    (path := tmp_path / "choices.csv").write_text("item,choice,comment\nsource/0,ignore,blurred\n")
    source = array_domain(np.eye(25), ["mug"] * 25)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda row: ChoicesFile(path, source).save(row, "keep"), range(1, 25)))
    assert apply_choices(source, path)[1].tolist() == [0] + [1] * 24
    assert read_choices(path).comment.iloc[0] == "blurred"
