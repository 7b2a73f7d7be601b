"""Every kind of run as an ONNX file, against `predict`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import colour_folders
from PIL import Image

from lbi_nb.data.storage import InputError
from lbi_nb.evidence.head import Head
from lbi_nb.features.images import ImageVectoriser, Recipe
from lbi_nb.features.vectorisers import GivenFeatures
from lbi_nb.fit.export import export_onnx
from lbi_nb.fit.fitting import fit_run
from lbi_nb.fit.models import FrozenModel, Network, Predictor, load_predictor
from lbi_nb.ignoring.models import Blueprint

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
FORMAT_1 = Path(__file__).parent / "format1" / "runs"
rng = np.random.default_rng(0)


def served(predictor, folder, x):
    export_onnx(predictor, file := folder / "out" / "model.onnx")
    assert list(file.parent.iterdir()) == [file] and __file__.encode()[:12] not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == predictor.classes
    name = session.get_inputs()[0].name
    np.testing.assert_allclose(session.run(None, {name: x[:1]})[0], session.run(None, {name: x})[0][:1], atol=1e-5)
    return session.run(None, {name: x})[0]


def pictures(folder, size):
    files = sorted(colour_folders(folder / "images", n=2).rglob("*.png"))
    return files, np.stack([Image.open(file).resize((size, size)) for file in files]).transpose(0, 3, 1, 2)


def random_head(widths, outputs, classes):
    centres = {name: rng.normal(size=width).astype(np.float32) for name, width in widths.items()}
    weights = {name: rng.normal(size=(width + 1, outputs)).astype(np.float32) for name, width in widths.items()}
    return Head(centres, dict.fromkeys(widths, 3.0), weights, rng.normal(size=outputs), classes)


@pytest.mark.parametrize("name", ["embeddings", "small_cnn"])
def test_format_1_runs_on_arrays(name, tmp_path):
    predictor, x = load_predictor(FORMAT_1 / name), np.load(FORMAT_1 / name / "new.npz")["features"].astype(np.float32)
    np.testing.assert_allclose(served(predictor, tmp_path, x), predictor.probabilities(x), atol=1e-5)


def test_two_backbones_one_of_which_shrinks_its_input(tmp_path):
    recipes = [Recipe("test_resnet.r160_in1k", 40, 32, exact=True), Recipe("resnet18.tv_in1k", 40, 40, exact=True)]
    head = random_head({recipe.arch: recipe.backbone().network.width for recipe in recipes}, 3, np.arange(3))
    predictor = Predictor(FrozenModel(ImageVectoriser(recipes, []), head), ["é", "b", "c"], "images", None, None)
    files, x = pictures(tmp_path, 40)
    np.testing.assert_allclose(served(predictor, tmp_path, x), predictor.probabilities(files), atol=1e-4)


def test_a_fine_tuned_network(tmp_path):
    blueprint = Blueprint(["a", "b"], [96], frozen=False, arch="test_resnet.r160_in1k", size=32)
    (module := blueprint.build())[-1].weight.data.normal_(std=0.05)
    predictor = Predictor(Network(module, blueprint), ["a", "b"], "images", None, None)
    files, x = pictures(tmp_path, 32)
    np.testing.assert_allclose(served(predictor, tmp_path, x), predictor.probabilities(files), atol=1e-4)


def test_a_regression_on_a_block_with_no_sphere(tmp_path):
    head, x = Head({}, {}, {"features": rng.normal(size=(6, 1))}, np.ones(1)), rng.normal(size=(5, 2, 3)).astype("f4")
    predictor = Predictor(FrozenModel(GivenFeatures([2, 3]), head), [], "features", None, None)
    np.testing.assert_allclose(served(predictor, tmp_path, x)[:, 0], predictor.predict(x).label, atol=1e-4)


def test_a_table_run_says_how_to_serve_it(tmp_path):
    table = pd.DataFrame({"height": rng.normal(size=40), "ward": ["a", "b"] * 20, "label": ["x", "y"] * 20})
    with pytest.raises(InputError, match="load_predictor"):
        export_onnx(fit_run(table[:30], table[30:]), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
