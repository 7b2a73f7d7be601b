"""Pictures of every depth, a cache in trouble, backbones of every kind, and a cluster."""

import io
import logging
import os
import sqlite3
import struct
import subprocess
import sys
import time
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image, features
from sklearn.datasets import load_sample_images

from lbi_nb.data.domains import Domain
from lbi_nb.data.images import grey_levels, image_bytes, image_files, open_image
from lbi_nb.data.storage import InputError
from lbi_nb.features import backbones, cache, duplicates, images
from lbi_nb.features.images import embed, fit_image_vectoriser

SMALL = "resnet18.tv_in1k"
RAMP = np.tile(np.linspace(0, 1, 64), (64, 1))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LBI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features-2.sqlite"


def stored(folder, pictures, suffix="png"):
    folder.mkdir(exist_ok=True)
    paths = [str(folder / f"{number}.{suffix}") for number in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path)
    return Domain(pd.DataFrame({"item": paths, "source": folder.name, "label": ""}))


def noise(count):
    return np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def with_stray_pixels(values):
    values = values.astype(np.float32)
    values[0, :4] = [np.nan, np.inf, -3.4e38, 1e6]
    return values


DEPTHS = {
    "floats to 1": lambda a: a.astype(np.float32),
    "tiny floats": lambda a: (a * 1e-6).astype(np.float32),
    "kelvin": lambda a: (a * 20 + 290).astype(np.float32),
    "signed": lambda a: (a * 4000 - 1000).astype(np.int32),
    "10 bits": lambda a: (a * 1023).astype(np.uint16),
    "12 bits, big-endian": lambda a: (a * 4095).astype(">u2"),
    "stray pixels": with_stray_pixels,
}


@pytest.mark.parametrize("convert", DEPTHS.values(), ids=DEPTHS)
def test_deep_pictures_keep_contrast_and_brightness(tmp_path, convert):
    table = stored(tmp_path, [convert(RAMP / 2), convert(RAMP)], "tif").table
    dim, bright = (np.asarray(open_image(file, levels=grey_levels([table])), int)[9, :, 0] for file in table.item)
    assert len(set(bright)) == 64 and np.ptp(bright) > 200
    assert np.ptp(dim) == pytest.approx(np.ptp(bright) / 2, abs=2)


def test_deep_colour_keeps_its_low_bits():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    values = (np.dstack([RAMP, RAMP.T, 1 - RAMP]) * 1020).round().astype(">u2")
    header, rows = struct.pack(">IIBBBBB", 64, 64, 16, 2, 0, 0, 0), b"".join(b"\0" + row.tobytes() for row in values)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    np.testing.assert_allclose(open_image(png), values / 4, atol=0.6)


def test_tiffs_that_pillow_would_misread():
    def retagged(picture, old, new):
        picture.save(content := io.BytesIO(), "TIFF")
        for before, after in zip(old, new, strict=True):
            assert before in content.getvalue()
            content = io.BytesIO(content.getvalue().replace(before, after))
        return content.getvalue()

    def tag(number, value):
        return struct.pack("<HHII", number, 3, 1, value)

    unsigned = Image.fromarray((RAMP * 4e9).astype(np.uint32).view(np.int32))
    opened = open_image(retagged(unsigned, [tag(339, 2)], [tag(339, 1)]))
    np.testing.assert_allclose(np.asarray(opened)[..., 0], 255 * RAMP, atol=1)
    planes = retagged(Image.new("RGB", (8, 8)), [tag(284, 1), b"\x08\0" * 3], [tag(284, 2), b"\x10\0" * 3])
    with pytest.raises(InputError, match="separate planes"):
        open_image(planes)


def test_a_picture_is_scaled_alike_in_its_set_and_alone(tmp_path):
    domain = stored(tmp_path, [(RAMP * top).astype(np.uint16) for top in (1000, 4000)], "tif")
    vectoriser = fit_image_vectoriser([domain], SMALL, 32)
    in_memory = Domain(domain.table[:1].assign(content=[image_bytes(Image.open(domain.table.item[0]))]))
    assert isinstance(image_files(in_memory.table)[0], bytes)
    alone = images.ImageVectoriser.from_state(*vectoriser.state())(in_memory)[SMALL][0]
    dim, bright = vectoriser(domain)[SMALL]
    assert np.linalg.norm(alone - dim) < 0.1 * np.linalg.norm(bright - dim)


def test_format_1_keeps_its_scaling():
    deep, floats = (RAMP * 4095).astype(np.uint16), (RAMP * 300).astype(np.float32)
    assert (np.asarray(open_image(image_bytes(deep), levels=None))[..., 0] == (deep / 257).round()).all()
    assert open_image(image_bytes(floats), levels=None).tobytes() == Image.fromarray(floats).convert("RGB").tobytes()


@pytest.mark.parametrize("suffix", ["avif", "heic", "jpg", "png", "tif", "webp", "gif"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_named(tmp_path, suffix):
    if suffix == "avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    path, rng, refused = Path(stored(tmp_path, noise(1), suffix).table.item[0]), np.random.default_rng(0), 0
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(40):
        damaged = whole[: rng.integers(len(whole) // 2, len(whole) * 2)].copy()
        damaged[rng.integers(len(whole) // 2, size=4)] = 0
        path.write_bytes(damaged.tobytes())
        try:
            assert open_image(path, 8).size == (8, 8)
        except InputError as error:
            refused += str(path) in str(error) or pytest.fail(str(error))
    assert refused


def test_every_unreadable_file_is_named_at_once(tmp_path):
    domain = stored(tmp_path, noise(70))
    for number in (3, 69):
        (tmp_path / f"{number}.png").write_text(f"broken {number}")
    with pytest.raises(InputError, match=r"Cannot read 2 of the images.*/3\.png.*/69\.png"):
        embed(domain, SMALL, 32)


def test_reading_and_duplicates_need_no_torch():
    code = "import sys, lbi_nb.data.images, lbi_nb.features.duplicates; assert not {'torch', 'scipy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def squares():
    return cache.cached_vectors("squares", [bytes([n]) for n in range(200)], lambda rows: np.outer(rows, range(900)))


def change_vectors(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE vectors SET vector = zeroblob(length(vector))")


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:20_000]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 800_000),
    "changed vectors": change_vectors,
    "a folder": lambda path: path.unlink() or path.mkdir(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cache_changes_no_answer(empty_cache, damage):
    first = squares()
    damage(empty_cache)
    assert (squares() == first).all()


def test_a_full_disk_under_the_cache_is_named_and_stops_nothing(empty_cache, monkeypatch, caplog):
    def small_disk(connect=cache._connect):
        (database := connect()).execute("PRAGMA max_page_count = 8")
        return database

    monkeypatch.setattr(cache, "_connect", small_disk)
    with caplog.at_level(logging.WARNING, "lbi_nb"):
        assert (squares() == np.outer(range(200), range(900))).all()
    assert str(empty_cache) in caplog.text and "full" in caplog.text


@pytest.mark.parametrize("arch", ["pit_ti_224", "coat_lite_tiny", "crossvit_tiny_240", "volo_d1_224"])
def test_transformers_that_name_no_prefix_tokens(arch):
    backbone = backbones.Backbone(arch, pretrained=False)
    assert backbone.width >= 100


def test_apples_gpu_is_used_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert backbones.default_device().type == "mps" and backbones.fast_precision(torch.device("mps")) is None


def test_other_weights_behind_a_name_are_refused_and_not_served_from_the_cache(tmp_path, monkeypatch):
    domain, create = stored(tmp_path, noise(2)), timm.create_model
    vectoriser = fit_image_vectoriser([domain], SMALL, 32)
    before = vectoriser(domain)[SMALL]
    monkeypatch.setattr(timm, "create_model", lambda _, **options: create("resnet18.a1_in1k", **options))
    monkeypatch.setattr(images, "load_backbone", backbones.load_backbone.__wrapped__)
    with pytest.raises(InputError, match=f"other weights of {SMALL}"):
        vectoriser(domain)
    assert not np.allclose(embed(domain, SMALL, 32).features, before, atol=0.1)


def test_the_default_pair_reads_class_names_and_agrees_with_open_clip(tmp_path):
    import open_clip

    photos = [Image.fromarray(photo).resize((224, 224)) for photo in load_sample_images().images]
    vectoriser = fit_image_vectoriser([domain := stored(tmp_path, photos)])
    blocks, names = vectoriser(domain), vectoriser.class_names(["ChineseTemple", "orange_flower"])
    assert list(blocks) == [backbones.DEFAULT_ARCH, clip := backbones.IMAGE_TEXT_ARCH] and list(names) == [clip]
    assert (blocks[clip] @ names[clip].T).argmax(1).tolist() == [0, 1]
    model, transform = open_clip.create_model_from_pretrained(*clip.split("/"))
    reference = model.encode_image(torch.stack([transform(photo) for photo in photos])).detach()
    assert torch.cosine_similarity(torch.from_numpy(blocks[clip]), reference).min() > 0.999
    prompts = open_clip.tokenize([prompt.format("orange flower") for prompt in backbones.PROMPTS])
    reference = model.encode_text(prompts, normalize=True).mean(0).detach()
    assert torch.cosine_similarity(torch.from_numpy(names[clip][1]), reference, dim=0) > 0.999


def test_cores_side_by_side_give_the_same_features(tmp_path, monkeypatch):
    domain, threads, found = stored(tmp_path, noise(70)), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            monkeypatch.setenv("LBI_CACHE", str(tmp_path / f"cache{count}"))
            torch.set_num_threads(count)
            found.append(embed(domain, SMALL, 32, exact=True).features)
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_allclose(*found, atol=1e-4)


def test_a_cluster_that_loses_a_worker_and_then_its_client(tmp_path, empty_cache, monkeypatch):
    distributed = pytest.importorskip("distributed")
    domain, diary = stored(tmp_path / "images", noise(160)), tmp_path / "embedded.txt"

    def noted(work, levels, chunk):
        "The first worker to get picture 64 is killed. Whatever is embedded goes in the diary."
        names = [Path(file).stem for file in chunk[1].values()]
        if "64" in names and not diary.with_name("killed").exists():
            diary.with_name("killed").touch()
            os.kill(os.getpid(), 9)
        while "128" in names and not diary.with_name("restarted").exists():
            time.sleep(0.05)
        vectors = work(levels, chunk)
        with diary.open("a") as file:
            file.write(" ".join(names) + " ")
        return vectors

    def store_then_stop(recipe, vectors):
        cache.write_vectors(recipe, vectors)
        if len(cache.read_vectors(recipe, domain.digests.tolist())) == 128:
            raise KeyboardInterrupt

    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(local_directory=tmp_path, **options) as cluster, cluster.get_client() as client:
        monkeypatch.setattr(client, "submit", lambda *task, submit=client.submit: submit(noted, *task, pure=False))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(images, "write_vectors", store_then_stop)
            embed(domain, SMALL, 32, exact=True, executor=client)
        diary.write_text("")
        diary.with_name("restarted").touch()
        spread = embed(domain, SMALL, 32, exact=True, executor=client).features
    assert diary.with_name("killed").exists() and set(map(int, diary.read_text().split())) == set(range(128, 160))
    empty_cache.unlink()
    np.testing.assert_allclose(spread, embed(domain, SMALL, 32, exact=True).features, atol=1e-4)


def test_resaved_and_resized_pictures_are_grouped(tmp_path):
    def resaved(picture):
        picture.save(content := io.BytesIO(), "JPEG", quality=50)
        return Image.open(content)

    tiles = [Image.fromarray(pixels[:5, :5]).resize((100, 100)) for pixels in noise(20)]
    domain = stored(tmp_path, [*tiles, resaved(tiles[0]), tiles[1].resize((50, 50))])
    groups = duplicates.duplicate_groups(fit_image_vectoriser([domain], SMALL, 64)(domain), domain)
    assert groups.tolist() == [*range(len(tiles)), 0, 1]


@pytest.mark.parametrize("rows, width", [(500, 2), (500, 16), (500, 300), (20_000, 32)])
def test_only_planted_copies_are_grouped_in_any_row_order(rows, width):
    rng = np.random.default_rng(width)
    labels = rng.integers(5, size=rows)
    x = 1000 + 8 * rng.normal(size=(5, width))[labels] + rng.normal(size=(rows, width))
    x[-50:], labels[-50:] = x[:50] + (0.05 * rng.normal(size=(50, width)) if width > 2 else 0), labels[:50]
    planted = np.r_[np.arange(rows - 50), np.arange(50)]
    for order in (np.arange(rows), rng.permutation(rows)):
        domain = Domain(pd.DataFrame({"item": order, "source": "", "label": labels[order].astype(str)}), x[order])
        groups = duplicates.duplicate_groups({"features": domain.features}, domain)
        assert (pd.factorize(groups)[0] == pd.factorize(planted[order])[0]).all()


def test_small_tight_classes_are_not_bursts():
    labels = np.arange(18) % 3
    x = 10 * np.eye(3, 50)[labels] + 0.1 * np.random.default_rng(0).normal(size=(18, 50))
    domain = Domain(pd.DataFrame({"item": range(18), "source": "", "label": labels.astype(str)}), x)
    assert duplicates.duplicate_groups({"features": x}, domain).tolist() == list(range(18))
