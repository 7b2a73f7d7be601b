"""Benchmark copies as people have them, and downloads from a loopback server."""

import gzip
import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbi_nb.data import fetching
from lbi_nb.data.benchmarks import (
    IMAGECLEF,
    OFFICE31,
    OFFICECALTECH,
    OFFICEHOME,
    Benchmark,
    Folder,
    Release,
    benchmark_parts,
    fetch_benchmark,
    load_benchmark,
    read_folder,
)
from lbi_nb.data.domains import array_domain
from lbi_nb.data.fetching import fetch_archive
from lbi_nb.data.storage import InputError

DATA = os.environ.get("LBI_DATA", "")
needs_data = pytest.mark.skipif(not DATA, reason="set LBI_DATA to the folder of benchmark data")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def shrunk(benchmark, size):
    return benchmark._replace(folders=tuple(folder._replace(size=size) for folder in benchmark.folders))


@pytest.mark.parametrize(
    ("benchmark", "layout", "domains"),
    [
        (OFFICE31, "office31/{}/images", "amazon webcam dslr"),
        (OFFICE31, "{}", "Amazon Webcam DSLR"),
        (OFFICE31, "office31/domain_adaptation_images/{}/images", "amazon webcam dslr"),
        (OFFICEHOME, "office_home/OfficeHomeDataset_10072016/{}", "Art Clipart Product Real+World"),
        (OFFICEHOME, "office-home/images/{}", "Art Clipart Product Real_World"),
    ],
)
def test_folder_layouts(tmp_path, benchmark, layout, domains):
    for domain in domains.split():
        touch(tmp_path / layout.format(domain.replace("+", " ")), "pen/1.jpg", "mug/1.jpg", "mug/Thumbs.db")
    touch(tmp_path, "__MACOSX/amazon/pen/1.jpg", "reviews/amazon/dvd.txt")
    loaded = load_benchmark(shrunk(benchmark, 2), tmp_path)
    assert [domain.table.label.tolist() for domain in loaded.values()] == [["mug", "pen"]] * len(benchmark.folders)


def clef_copy(root, listing, *files):
    touch(root / "c", *files)
    (root / "list").mkdir()
    (root / "list/cList.txt").write_bytes(listing.encode())
    return read_folder(IMAGECLEF.folders[0]._replace(size=3), root)


@pytest.mark.parametrize("subfolder", ["056.dog/", ""])
def test_imageclef_labels_come_from_its_lists(tmp_path, subfolder):
    listing = "\ufeffc/056.dog/b.jpg 7\r\nc\\056.dog\\a 1.JPEG\t11\r\n\r\nc/056.dog/b.jpg 0\r\n"
    table = clef_copy(tmp_path, listing, f"{subfolder}a 1.JPEG", f"{subfolder}b.jpg", "unlisted.jpg").table
    assert [Path(item).name for item in table.item] == ["b.jpg", "a 1.JPEG", "b.jpg"]
    assert table.label.tolist() == ["dog", "people", "aeroplane"]


@pytest.mark.parametrize(
    ("listing", "cause"),
    [("c/a.jpg 12", "Line 1"), ("c/a.jpg 0\nc/a.jpg", "Line 2"), ("c/b.jpg 0", "lacks c/b.jpg"), ("", "holds 0")],
)
def test_a_bad_list_is_named(tmp_path, listing, cause):
    with pytest.raises(InputError, match=cause):
        clef_copy(tmp_path, listing, "a.jpg")


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.lists(st.integers(0, 59), min_size=1), st.integers(1, 99), st.sampled_from([None, 1, 3]))
def test_no_seed_trains_on_a_test_image(copies, seed, shots):
    content = np.array([*range(60), *copies])
    domain = array_domain(content[:, None], content % 3)
    train, valid, test = (set(part.digests) for part in benchmark_parts(domain, OFFICE31, seed, shots))
    assert test == set(benchmark_parts(domain, OFFICE31, 0).test.digests)
    assert not (train & test or valid & test or train & valid)


@needs_data
def test_the_real_office_sets():
    sizes = {short: len(domain) for short, domain in load_benchmark("officecaltech", DATA).items()}
    assert sizes == {"A": 958, "W": 295, "D": 157, "C": 1123}  # as in Gong et al.
    webcam = read_folder(OFFICE31.folders[1], DATA)
    parts = benchmark_parts(webcam, OFFICE31, seed=0)
    assert [len(part) / 795 for part in parts] == pytest.approx([0.6, 0.2, 0.2], abs=0.01)
    assert set(benchmark_parts(webcam, OFFICECALTECH, seed=1).test.table.item) < set(parts.test.table.item)


@needs_data
def test_the_real_list_files(tmp_path):
    (tmp_path / "list").symlink_to(Path(DATA, "formats/imageclef/list").absolute())
    lists = [*tmp_path.glob("list/*.txt"), *Path(DATA, "formats/office_home/image_list").iterdir()]
    listed = pd.concat([pd.read_csv(path, sep=" ", names=["item", "id"]) for path in lists], ignore_index=True)
    listed["item"] = [str(tmp_path / item.lstrip("/")) for item in listed.item]
    touch(tmp_path, *listed.item)
    for benchmark, n_classes in [(IMAGECLEF, 12), (OFFICEHOME, 65)]:
        for domain in load_benchmark(benchmark, tmp_path).values():
            both = domain.table.merge(listed.drop_duplicates("item", keep=False))
            assert len(domain.classes) == len(both.groupby(["label", "id"])) == n_classes


FILES = {f"wrapper/shop/{name}.jpg": np.random.default_rng(0).bytes(4000) for name in ("mug/1", "pen/2")}


def zipped(files=FILES):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files=FILES):
    "A member whose content is text is a link to there."
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def serve(monkeypatch):
    "Call it with a body, for a loopback link that answers with it."
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    answer = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer["status"])
            self.send_header("Content-Length", str(answer["length"]))
            self.end_headers()
            self.wfile.write(answer["body"])

    def link(body, status=200, length=None):
        answer.update(body=body, status=status, length=length or len(body))
        return f"http://127.0.0.1:{server.server_port}/download?id=1"

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield link
        server.shutdown()


@pytest.mark.parametrize("body", [zipped(), tarred()], ids=["zip", "tar"])
def test_a_benchmark_is_fetched_once(tmp_path, serve, body):
    release = Release("mine", serve(body), f"md5:{hashlib.md5(body).hexdigest()}")
    benchmark = Benchmark("mine", (Folder("S", "shop", 2, release),))
    with pytest.raises(InputError, match="Get the images from"):
        load_benchmark(benchmark, tmp_path)
    assert not list(tmp_path.iterdir())
    items = fetch_benchmark(benchmark, tmp_path)["S"].table.item
    assert [Path(item).read_bytes() for item in items] == list(FILES.values())
    serve(b"", 404)
    assert len(fetch_benchmark(benchmark, tmp_path)["S"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


BAD_ANSWERS = {
    "dead link": ({"body": b"gone", "status": 404}, "404"),
    "web page": ({"body": b"<html>Quota exceeded</html>"}, "web page"),
    "half a zip": ({"body": zipped()[:4500]}, "cut short"),
    "half a tar": ({"body": tarred()[:2000]}, "Cannot fetch"),
    "tar cut between files": ({"body": gzip.decompress(tarred())[:4608]}, "cut short"),
    "dropped connection": ({"body": zipped()[:100], "length": 9000}, "IncompleteRead"),
    "huge download": ({"body": zipped(), "length": 10**12}, "more than 20 GB"),
    "path that climbs": ({"body": tarred({"../../outside": b"x"})}, "outside the destination"),
    "link that climbs": ({"body": tarred({"link": "../..", "link/outside": b"x"})}, "outside the destination"),
}


@pytest.mark.parametrize(("answer", "cause"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_a_bad_download_leaves_nothing(tmp_path, serve, answer, cause):
    with pytest.raises(InputError, match=f"{cause}.*unpack it into .*mine"):
        fetch_archive(serve(**answer), tmp_path / "mine")
    assert not list(tmp_path.iterdir())


def test_a_wrong_checksum_leaves_nothing(tmp_path, serve):
    with pytest.raises(InputError, match="does not match"):
        fetch_archive(serve(zipped()), tmp_path / "mine", f"md5:{'0' * 32}")
    assert not list(tmp_path.iterdir())


def test_an_archive_that_swells_is_refused(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_BYTES", 50_000)
    with pytest.raises(InputError, match="holds more than"):
        fetch_archive(serve(tarred({"zeros": bytes(60_000)})), tmp_path / "mine")
    assert not list(tmp_path.iterdir())


def test_a_folder_is_never_overwritten(tmp_path, serve):
    touch(tmp_path, "mine/notes.txt")
    with pytest.raises(InputError, match="exists already"):
        fetch_archive(serve(zipped()), tmp_path / "mine")
    assert (tmp_path / "mine/notes.txt").exists()
