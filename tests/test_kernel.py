"Properties of MMD and KMM, and the inputs that break other solvers."

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from lbi_nb.data.storage import InputError
from lbi_nb.experiments.kernels import Samples, cvxopt_kmm, weighted_mmd2
from lbi_nb.kernel import kmm as kmm_module
from lbi_nb.kernel.kmm import kmm
from lbi_nb.kernel.mmd import mmd, mmd_test, squared_mmd

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
kernels = st.sampled_from(["linear", "rbf", "multi"])
X, Y = Samples(80, 50, 4, 0.5).draw(0)


@st.composite
def samples(draw):
    "Two samples of any scale, with repeated rows."
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    columns, scale = draw(st.integers(1, 5)), draw(st.sampled_from([1e-6, 1.0, 1e6]))
    pool = scale * rng.normal(size=(draw(st.integers(1, 40)), columns))
    source, target = (pool[rng.integers(len(pool), size=draw(st.integers(1, 30)))] for _ in range(2))
    return source, target + scale * draw(st.sampled_from([0, 0.5, 5]))


@seeded
@given(samples(), kernels)
def test_mmd_is_symmetric_and_ignores_order_and_offset(pair, kernel):
    source, target = pair
    scale = np.abs(source).max()
    same = pytest.approx(mmd(source, target, kernel), abs=1e-6 * (scale if kernel == "linear" else 1))
    assert mmd(target, source, kernel) == same
    assert mmd(source[::-1] + 100 * scale, target + 100 * scale, kernel) == same
    assert mmd(source, source[::-1], kernel) <= 1e-6 * (scale if kernel == "linear" else 1)


@seeded
@given(samples(), kernels, st.sampled_from([1, 1.5, 10]), st.sampled_from([0, 0.1, "auto"]), st.sampled_from([0, 0.2]))
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_kmm_is_feasible_even_when_stopped_early(pair, kernel, B, reg, eps):
    weights = kmm(*pair, kernel, B=B, reg=reg, eps=eps, max_iter=60)
    assert weights.shape == (len(pair[0]),)
    assert weights.min() >= 0 and weights.max() <= B
    assert abs(weights.mean() - 1) <= eps + 1e-6


def test_the_unbiased_estimate_has_no_bias():
    pairs = [Samples(6, 4, 3, 0).draw(seed) for seed in range(400)]
    for kernel in ("linear", "rbf"):
        estimates = np.array([squared_mmd(*pair, kernel, 0.2, unbiased=True).item() for pair in pairs])
        assert abs(estimates.mean()) < 3 * estimates.std() / 20


@pytest.mark.parametrize("kernel", ["linear", "rbf", "multi"])
@pytest.mark.parametrize(
    "form",
    [
        pd.DataFrame,
        sparse.coo_matrix,
        sparse.csc_array,
        np.ndarray.tolist,
        lambda rows: torch.tensor(rows, dtype=torch.float32, requires_grad=True),
        lambda rows: torch.tensor(rows).to_sparse(),
        pytest.param(
            lambda rows: torch.tensor(rows).cuda(),
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
)
def test_every_form_of_input_gives_the_same_result(form, kernel):
    assert mmd(form(X), Y, kernel) == pytest.approx(mmd(X, Y, kernel), rel=1e-4)
    assert mmd_test(form(X), form(Y), kernel, permutations=99).p_value == mmd_test(X, Y, kernel, None, 99).p_value
    assert kmm(form(X), form(Y), kernel) == pytest.approx(kmm(X, Y, kernel), abs=0.02)


def test_sparse_rows_stay_sparse():
    "Dense, these would take 64 GB; and the linear kernel's Gram matrix would take 320 GB."
    wide = sparse.random_array((1000, 8_000_000), density=1e-6, rng=0, format="csr")
    assert mmd(wide[:500], wide[500:]) > 0
    tall = sparse.random_array((200_000, 50), density=0.02, rng=0, format="csr")
    assert kmm(tall, tall[:100], "linear").std() > 0


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_mmd_holds_one_block_at_a_time():
    with LargestTensor() as largest:
        mmd(*Samples(700, 4000, 8, 0.1, "float32").draw(0))
    assert largest.elements == 512 * 512


def test_single_precision_far_from_the_origin():
    assert mmd((X + 1e4).astype("float32"), (Y + 1e4).astype("float32")) == pytest.approx(mmd(X, Y), rel=1e-3)


@pytest.mark.parametrize("columns, shift", [(50, 0.3), (10, 0.5), (2, 1.5)])
def test_kmm_reaches_the_objective_of_cvxopt(columns, shift):
    pytest.importorskip("cvxopt")
    source, target = Samples(300, 200, columns, shift).draw(0)
    gamma = 1 / (2 * columns)
    ours, theirs = kmm(source, target, gamma=gamma, reg=0), cvxopt_kmm(source, target, gamma)
    assert weighted_mmd2(source, target, gamma, ours) <= 1.01 * weighted_mmd2(source, target, gamma, theirs)


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("columns, freedom", [(1, 3), (2, 3), (2, 1), (10, 3), (30, 1), (200, 3)])
def test_textbook_kmm_converges_on_heavy_tails(columns, freedom):
    pytest.importorskip("cvxopt")
    rng, gamma = np.random.default_rng(0), 1 / (6 * columns)
    source, target = rng.standard_t(freedom, (400, columns)), rng.standard_t(freedom, (150, columns)) + 0.5
    ours, theirs = kmm(source, target, gamma=gamma, reg=0, max_iter=200), cvxopt_kmm(source, target, gamma)
    assert weighted_mmd2(source, target, gamma, ours) <= 1.01 * weighted_mmd2(source, target, gamma, theirs) + 2e-7


@seeded
@given(samples(), st.sampled_from([1.001, 1.5, 1000]), st.sampled_from([1e-6, 0.2, None]), st.sampled_from([10, 99]))
@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_textbook_kmm_converges_under_any_bounds(pair, B, eps, max_exact_rows):
    with patch.object(kmm_module, "MAX_EXACT_ROWS", max_exact_rows):
        weights = kmm(*pair, B=B, reg=0, eps=eps, max_iter=300)
    assert abs(weights.mean() - 1) <= (eps or 1) + 1e-6


def test_a_narrow_kernel_on_far_clusters_keeps_its_digits():
    def weights(gap):
        return kmm(np.vstack([X, X + gap]), np.vstack([Y, Y + gap]), gamma=0.1)

    assert weights(1e5) == pytest.approx(weights(20), abs=0.01)


def test_regularised_kmm_equals_its_closed_form_when_no_bound_is_met():
    n, K, kappa = len(X), rbf_kernel(X, gamma=0.1), rbf_kernel(X, Y, gamma=0.1).mean(axis=1)
    exact = np.linalg.solve(K / n + 0.2 * np.eye(n), kappa + 0.2)
    assert kmm(X, Y, gamma=0.1, reg=0.2, eps=0.9, tol=1e-6) == pytest.approx(exact, abs=5e-3)


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("reg", [0, "auto"])
def test_kmm_solves_for_every_row_of_awkward_input(kernel, reg):
    "1,001 rows, each repeated, in 3 columns of about a million, under a tight bound."
    source, target = Samples(143, 100, 3, 1.0).draw(0)
    weights = kmm(1e6 * np.tile(source, (7, 1)), 1e6 * target, kernel, B=2, reg=reg)
    assert weights.shape == (1001,) and weights.min() >= 0 and weights.max() <= 2
    assert weights[-143:] == pytest.approx(weights[:143], abs=0.02)
    assert np.corrcoef(weights[:143], source.sum(axis=1))[0, 1] > 0.6


def test_nystrom_weights_are_close_to_the_exact_ones(monkeypatch):
    source, target = Samples(1500, 700, 10, 0.3, "float32").draw(0)
    exact = kmm(source, target)
    monkeypatch.setattr(kmm_module, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(kmm_module, "LANDMARKS", 200)
    approximate = kmm(source, target)
    assert 0 < np.abs(approximate - exact).mean() < 0.05 * exact.std()


@pytest.mark.parametrize("function", [mmd, mmd_test, kmm])
@pytest.mark.parametrize(
    "target, cause",
    [
        (Y * np.nan, "NaN"),
        (torch.tensor(Y * np.inf), "infinity"),
        (Y[:, :2], "4 columns"),
        (Y[:0], "not empty"),
        (Y[:, 0], "matrix"),
    ],
)
def test_bad_input_names_its_cause(function, target, cause):
    with pytest.raises(InputError, match=cause):
        function(X, target)
