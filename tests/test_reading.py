"""Published layouts, and tables however they were saved, give the right items, labels and features."""

import json
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbi_nb.data.labels import check_classes
from lbi_nb.data.reading import load_domain, load_items
from lbi_nb.data.storage import InputError, write_table
from lbi_nb.features.vectorisers import fit_vectoriser

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def make(root, names="", files=()):
    """Empty files of the `names`, and the text `files`."""
    for name, text in (dict.fromkeys(names.split(), "") | dict(files)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def labels_by_file(domain):
    return {Path(item).name: label for item, label in zip(domain.table.item, domain.table.label, strict=True)}


@pytest.mark.parametrize(
    "train, test",
    [("train", "test"), ("seg_train", "seg_test"), ("train2017", "test2017"), ("Training_set", "Testing"),
     ("data/TrainImages/all", "data/eval/all")],
)
def test_split_folders_are_parts_and_never_classes(tmp_path, train, test):
    make(tmp_path, f"{train}/ant/a.png {train}/bee/b.png {test}/ant/c.png {test}/bee/d.png")
    table = load_domain(tmp_path).table.sort_values("item", key=lambda items: items.str[-5:])
    assert table.label.tolist() == ["ant", "bee", "ant", "bee"]
    assert table.part.tolist() == ["train", "train", "test", "test"]


@pytest.mark.parametrize("flat", ["test", "test1", "test/unknown", "test/test", "seg_pred", "unlabeled"])
def test_a_flat_folder_beside_a_split_has_no_labels(tmp_path, flat):
    make(tmp_path, f"train/ant/a.png train/bee/b.png {flat}/c.png")
    assert labels_by_file(load_domain(tmp_path)) == {"a.png": "ant", "b.png": "bee"}
    assert labels_by_file(load_domain(tmp_path, labelled=False))["c.png"] == ""


@pytest.mark.parametrize("classes", ["train car", "valid invalid", "bullet_train freight_train", "train test_tube dog"])
def test_a_class_may_be_named_like_a_split(tmp_path, classes):
    make(tmp_path, " ".join(f"{name}/a.png" for name in classes.split()))
    assert load_domain(tmp_path).classes == sorted(classes.split())


@pytest.mark.parametrize(
    "names, cause",
    [("train/a.png test/b.png", "has no class"), ("art/ant/a.png art/bee/b.png web/ant/c.png web/bee/d.png", "domain")],
)
def test_a_doubtful_layout_stops(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        load_domain(make(tmp_path, names))


LABEL_FILES = {
    "excel.csv": "path,label,,\nimages/007.jpg,ant,,\nimages/b c.png,bee,,\n",
    "_classes.csv": "filename, Unlabeled, ant, bee\n007.jpg, 0, 1, 0\nb c.png, 0, 0, 1\n",
    "metadata.csv": "file_name,label\nimages/007.jpg,ant\nimages/b c.png,bee\n",
    "metadata.jsonl": '{"file_name": "007.jpg", "label": "ant"}\n{"file_name": "b c.png", "label": "bee"}\n',
    "labels.csv": "id,breed\n007,ant\nb c,bee\n",
    "train.csv": "image_id,patient_id,age,target\n007,p1,60,ant\nb c,p1,61,bee\n",
    "list.txt": "images/007.jpg ant\r\nimages/b c.png bee\r\n",
    "bare.csv": "images\\007.jpg;ant\nimages\\b c.png;bee\n",
    "project-1.csv": "annotation_id,annotator,choice,created_at,id,image,lead_time,updated_at\n"
    "1,1,ant,2024-01-01,1,/data/upload/1/0a1b2c3d-007.jpg,2.5,2024-01-01\n"
    "2,1,bee,2024-01-01,2,/data/local-files/?d=images/b%20c.png,1.5,2024-01-01\n",
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_a_label_file_reads_by_itself_and_inside_its_folder(tmp_path, name):
    make(tmp_path, "images/007.jpg", {"images/b c.png": "", name: LABEL_FILES[name], "README.txt": "Bees, mostly."})
    for where in (tmp_path / name, tmp_path):
        assert labels_by_file(load_domain(where)) == {"007.jpg": "ant", "b c.png": "bee"}


def test_label_settles_a_doubt_and_other_splits_keep_their_folders(tmp_path):
    make(tmp_path, "train/a.png test/ant/b.png test/bee/c.png", {"labels.csv": "path,true,crowd\ntrain/a.png,ant,bee"})
    with pytest.raises(InputError, match="--label"):
        load_domain(tmp_path)
    assert labels_by_file(load_domain(tmp_path, label="Crowd")) == {"a.png": "bee", "b.png": "ant", "c.png": "bee"}
    with pytest.raises(InputError, match="no column 'crwod'"):
        load_domain(tmp_path / "labels.csv", label="crwod")


def test_a_name_that_macos_stored_is_found(tmp_path):
    make(tmp_path, "a.png " + unicodedata.normalize("NFD", "é.png"), {"my.csv": "path,label\na.png,ant\né.png,bee"})
    assert all(Path(item).is_file() for item in load_domain(tmp_path / "my.csv").table.item)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "nan", "", " "])
def test_a_missing_label_is_never_a_class(tmp_path, missing):
    frame = pd.DataFrame({"size": [1, 2, 3], "label": ["ant", missing, "bee"]})
    frame.to_csv(tmp_path / "my.csv", index=False)
    frame.to_excel(tmp_path / "my.xlsx", index=False)
    np.savez(tmp_path / "my.npz", features=np.eye(3), labels=[1, np.nan, 2])
    for where in (frame, *(tmp_path / f"my.{suffix}" for suffix in ("csv", "xlsx", "npz"))):
        assert load_domain(where, labelled=False).labelled.tolist() == [True, False, True]
        with pytest.raises(InputError, match="has no label"):
            load_domain(where)


@seeded
@given(
    st.lists(st.text("aé€’ß \"',;\t\n=@-", min_size=1).map(lambda text: f"{text}x".strip()), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
)
def test_texts_survive_any_separator_and_encoding(tmp_path_factory, texts, separator, encoding):
    path, table = tmp_path_factory.mktemp("texts") / "my.csv", pd.DataFrame({"text": texts, "label": "café"})
    table.assign(text="a" + table.text).to_csv(path, sep=separator, encoding=encoding, index=False)
    assert load_domain(path).cells.text.tolist() == [f"a{text}" for text in texts]
    write_table(path, table)
    assert (load_domain(path).cells.text.tolist(), load_domain(path).classes) == (texts, ["café"])


@pytest.mark.parametrize(
    "name, content",
    [
        ("my.train", '1\t"Best" film, ever\n0\tDull, and long\n'),
        ("my.tsv", '"Best" film, ever\t1\nDull, and long\t0\n'),
        ("my.csv", 'review,stars\n"""Best"" film, ever",1\n"Dull, and long",0\n'),
        ("my.csv", 'text;when;label\n"""Best"" film, ever";May;1\nDull,\rand long;June;0.0\n'),
        ("my.json", json.dumps([{"text": '"Best" film, ever', "label": 1}, {"text": "Dull, and long", "label": 0}])),
    ],
)
def test_forms_of_text(tmp_path, name, content):
    domain = load_domain(make(tmp_path, "", {name: content}) / name)
    assert domain.cells.text.tolist() == ['"Best" film, ever', "Dull, and long"]
    assert domain.table.label.tolist() == ["1", "0"]


PLAIN = "cost,ward,seen,label\n1234.5,north,2024-01-13,ill\n-2,south,2024-02-01,well\n,north,2024-03-02,ill\n"
SAVED = [
    "cost;ward;seen;label\n1.234,5;north;13.01.2024;ill\n-2;south;01.02.2024;well\nNA;north;02.03.2024;ill\n",
    'Label,Seen,Ward,Cost\nill,1/13/24,NORTH,"$1,234.50"\nwell,2/1/24,south,(2)\nill,3/2/24,north,?\n',
    "cost,ward,seen,label\n1234.5,north,45304,ill\n-2,south,45323,well\n#N/A,north,45353,ill\n",
    "Costs,,,\n,,,\n" + PLAIN.replace("\n-2", "\n\n-2") + "Total,,,\n",
    ",cost,ward,seen,label,source,id\n" + "".join(f"{n},{row},a,{n}\n" for n, row in enumerate(PLAIN.split()[1:])),
]


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_gives_the_same_features_however_it_was_saved(tmp_path, saved):
    make(tmp_path, "", {"plain.csv": PLAIN, "saved.csv": saved})
    plain, other = load_domain(tmp_path / "plain.csv"), load_domain(tmp_path / "saved.csv")
    vectoriser = fit_vectoriser([plain, other])
    assert [column.name for column in vectoriser.columns] == ["cost", "ward", "seen"]
    assert other.table.label.tolist() == ["ill", "well", "ill"]
    np.testing.assert_allclose(vectoriser(other)["columns"], vectoriser(plain)["columns"], atol=1e-5)


def test_a_late_word_among_numbers_spoils_no_other_cell(tmp_path):
    make(tmp_path, "", {"my.csv": "dose;label\n" + "0,5;a\n1,250;b\n" * 600 + "trace;a\n1.000,5;b\n"})
    assert load_domain(tmp_path / "my.csv").cells.dose.tolist()[-4:] == [0.5, 1.25, "trace", 1000.5]


def test_rows_are_named_as_their_own_file_shows_them(tmp_path):
    rows = 'Reviews\n\ntext,label\n"Two\nlines",a\n\nMore,b\n'
    make(tmp_path, "", {"x/my.csv": rows, "y/my.csv": "Id,text,label\n007,Bond,a\n"})
    assert load_domain(tmp_path / "x/my.csv").table.item.tolist() == ["my.csv:4", "my.csv:6"]
    both = load_domain([tmp_path / "x/my.csv", tmp_path / "y/my.csv"]).table
    assert (both.item[2], both.source.tolist()) == ("y/my.csv:Id=007", ["x/my", "x/my", "y/my"])


@pytest.mark.parametrize("extra", [{"likely": "a"}, {"source": "shop"}])
def test_a_table_that_we_wrote_reads_back(tmp_path, extra):
    pool = load_items(pd.DataFrame({"item": ["mug", "mug"], "=price": [-0.123456789, "<5"], "weight": [1e-9, None]}))
    write_table(tmp_path / "ours.csv", pool.table[["item"]].assign(label="a", **extra).join(pool.cells))
    again = load_domain(tmp_path / "ours.csv", label="grade")
    assert again.table.item.tolist() == ["table:0", "table:1"] and again.cells.equals(pool.cells)


def test_an_unlabelled_table_keeps_a_column_named_like_a_label():
    assert list(load_items(pd.DataFrame({"class": [1], "fare": [9], "lived": [0]}), label="lived").cells) == [
        "class",
        "fare",
    ]


def test_numbered_class_folders_are_classes(tmp_path):
    check_classes(domain := load_domain(make(tmp_path, " ".join(f"{n * n + 50}/a.png" for n in range(12)))))
    with pytest.raises(InputError, match="--task"):
        check_classes(domain.relabel(domain.table.label + "0"))


def test_reading_a_table_and_its_features_needs_no_torch(tmp_path):
    script = (
        "import sys; from lbi_nb.data.reading import load_domain; from lbi_nb.features.vectorisers import *;"
        "domain = load_domain(sys.argv[1]); fit_vectoriser([domain])(domain); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, make(tmp_path, "", {"my.csv": PLAIN}) / "my.csv"], check=True)
