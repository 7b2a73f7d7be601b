"""Checkpoints and exported Learners that release 0.1.0 wrote, in format 1, with what they gave then."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from helpers import blobs, learner, loader, quiet

from lbi_nb.data.storage import InputError
from lbi_nb.ignoring.callback import LearnByIgnoring

FOLDER = Path(__file__).parent / "format1" / "learners"
EXPECTED = np.load(FOLDER / "expected.npz")


def test_a_checkpoint_opens_whole_and_trains_on():
    learn = learner(cb := LearnByIgnoring(loader(*blobs(40, 0, 0.3))), path=FOLDER, model_dir=".").load("checkpoint")
    np.testing.assert_allclose(learn.model(torch.tensor(EXPECTED["x"])).detach(), EXPECTED["checkpoint"], atol=1e-5)
    np.testing.assert_array_equal(cb.weights[["weight", "a", "b"]], EXPECTED["weights"])
    np.testing.assert_array_equal(cb.weight_history, EXPECTED["history"])
    assert cb.levels.gamma == EXPECTED["gamma"] and cb.levels.judged
    assert all(state["step"] for state in cb.levels.twin_opt.state.values())
    learn.fit(1)
    assert len(cb.weight_history) == 4


@pytest.mark.parametrize("name", ["plain", "features"])
def test_an_exported_learner_predicts_as_it_did(name):
    with pytest.warns(UserWarning, match="pickle"):
        learn = quiet(load_learner(FOLDER / f"{name}.pkl"))
    labels, _, probabilities = zip(*map(learn.predict, torch.tensor(EXPECTED["x"])), strict=True)
    np.testing.assert_allclose(torch.stack(probabilities), EXPECTED[name], atol=1e-5)
    assert list(labels) == np.array(["no", "yes"])[EXPECTED[name].argmax(1)].tolist()
    with pytest.raises(InputError, match="keeps none"):
        _ = learn.learn_by_ignoring.weights
