"The multi-source estimators as scikit-learn citizens, and on awkward sources."

import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from lbi_nb.data.storage import InputError
from lbi_nb.data.synthetic import flip_labels, gaussian_sources, keep_labels
from lbi_nb.experiments.multisource import comparison_cell
from lbi_nb.multisource.baselines import ASVM, DAM, KMMPooling, Pooling
from lbi_nb.multisource.peerpool import PeerPool
from lbi_nb.multisource.pwmstl import PWMSTL
from lbi_nb.multisource.sources import leave_one_source_out

main = pytest.mark.parametrize("method", [PWMSTL, PeerPool])
every = pytest.mark.parametrize(
    "method", [PWMSTL, PeerPool, Pooling, KMMPooling, partial(KMMPooling, per_source=True), ASVM, DAM]
)


def problem(classes=2, distances=(0.5, 0.5, 1)):
    data = gaussian_sources(distances, rows=160, columns=5, classes=classes, seed=1)
    y = keep_labels(data.y, data.domain, {f"source{k}": 0.6 for k in range(len(distances))})
    return data.X, y, data.domain, data[data.domain == "target"]


X, y, domain, test = problem()


@parametrize_with_checks([PWMSTL(), PeerPool()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@every
@pytest.mark.parametrize("classes", [2, 4])
def test_learns_from_dense_and_sparse_rows(method, classes):
    X, y, domain, test = problem(classes)
    for form in (np.asarray, sparse.csr_array):
        model = pickle.loads(pickle.dumps(method("target").fit(form(X), y, domain=domain)))
        assert model.score(form(test.X), test.y) > 0.75


@every
def test_target_labels_are_never_read(method):
    scrambled = np.where(domain == "target", np.arange(len(y)) % 3, y)
    first, second = (method("target").fit(X, labels, domain=domain) for labels in (y, scrambled))
    np.testing.assert_array_equal(first.decision_function(X), second.decision_function(X))


@main
@pytest.mark.parametrize("base", [LogisticRegression(), GaussianNB(), SVC(), RandomForestClassifier(10)])
def test_any_base_classifier(method, base):
    X, y, domain, test = problem(classes=3)
    assert method("target", base).fit(X, y, domain=domain).score(test.X, test.y) > 0.7


@main
@pytest.mark.parametrize("names, dtype", [(["no", "yes"], "string"), ([-1, 1], "Int64"), ([False, True], "boolean")])
def test_any_label_type(method, names, dtype):
    expected = np.array(names)[method("target").fit(X, y, domain=domain).predict(test.X).astype(int)]
    listed = [None if np.isnan(label) else names[int(label)] for label in y]
    ids = pd.Series(pd.factorize(domain)[0], index=np.arange(len(y))[::-1])
    for labels in (listed, pd.Series(listed, dtype=dtype), pd.Categorical(listed), pd.array(listed, dtype=dtype)):
        model = method(3).fit(X, labels, domain=ids)
        assert model.predict(test.X).tolist() == expected.tolist()
        assert model.score(X, labels) == np.mean((model.predict(X) == np.array(listed))[~np.isnan(y)])


@every
@pytest.mark.parametrize("fault", ["no labels", "one class", "one row", "one source"])
def test_awkward_sources(method, fault):
    first = domain == "source0"
    labels = np.where(first & {"no labels": True, "one class": y == 0}.get(fault, False), np.nan, y)
    rows = {"one row": ~first | (np.arange(len(y)) == 0), "one source": first | (domain == "target")}.get(fault, ...)
    model = method("target").fit(X[rows], labels[rows], domain=domain[rows])
    assert model.score(test.X, test.y) > 0.85
    assert getattr(model, "suspects_", []) == []


def test_a_class_that_only_one_source_has_is_kept():
    X, y, domain, test = problem(classes=3)
    model = PeerPool("target").fit(X, np.where((y == 2) & (domain != "source0"), np.nan, y), domain=domain)
    assert model.suspects_ == []
    assert (model.predict(test.X[test.y == 2]) == 2).mean() > 0.6


def test_sources_of_one_class_each():
    labels = np.where(y == (domain == "source0"), y, np.nan)
    assert PeerPool("target").fit(X, labels, domain=domain).score(test.X, test.y) > 0.8
    with pytest.raises(InputError, match="none can vote"):
        PWMSTL("target").fit(X, labels, domain=domain)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("flips", [{}, {"source1": 1.0}, {"source2": 0.6}])
def test_peerpool_keeps_up_with_pooling_on_three_sources(classes, flips):
    gains = []
    for seed in range(6):
        data = gaussian_sources([0.5, 1, 1.5], classes=classes, seed=seed)
        labels = keep_labels(data.y, data.domain, {f"source{k}": 0.3 for k in range(3)}, seed)
        labels, target = flip_labels(labels, data.domain, flips, seed), data[data.domain == "target"]
        ours, pooled = (method("target").fit(data.X, labels, domain=data.domain) for method in (PeerPool, Pooling))
        assert ours.suspects_ == list(flips)
        gains.append(ours.score(target.X, target.y) - pooled.score(target.X, target.y))
    assert np.mean(gains) > (0.03 if flips else -0.005)


@main
@pytest.mark.parametrize("routing", [False, True])
def test_grid_search_over_a_pipeline(method, routing):
    pipeline = make_pipeline(StandardScaler(), method("target", LogisticRegression()))
    step = pipeline.steps[-1][0]
    bases = [DummyClassifier(), LogisticRegression()]
    search = GridSearchCV(pipeline, {f"{step}__estimator": bases}, cv=leave_one_source_out(y, domain, "target"))
    with config_context(enable_metadata_routing=routing):
        search.fit(X, y, **{"domain" if routing else f"{step}__domain": domain})
    assert search.best_index_ == 1 and search.best_score_ > 0.8


@main
@pytest.mark.parametrize(
    "change, cause",
    [
        ({"X": X * np.nan}, "NaN"),
        ({"y": y * np.nan}, "no labelled row"),
        ({"y": y * 0}, "one class"),
        ({"domain": domain[1:]}, "domain has 639"),
        ({"domain": None}, "Pass domain="),
        ({"domain": np.where(domain == "target", "other", domain)}, "'target' is empty"),
        ({"domain": [None, *domain[1:]]}, "Row 0 has no domain"),
    ],
)
def test_bad_input_names_its_cause(method, change, cause):
    with pytest.raises(InputError, match=cause):
        method("target").fit(**{"X": X, "y": y, "domain": domain} | change)


@main
def test_mismatched_columns(method):
    frame = pd.DataFrame(X, columns=list("abcde"))
    with pytest.raises(InputError, match="same order"):
        method("target").fit(frame, y, domain=domain).predict(frame[list("edcba")])
    with pytest.raises(InputError, match="4 features"):
        method("target").fit(X, y, domain=domain).predict(X[:, :4])


@pytest.mark.skipif("LBI_DATA" not in os.environ, reason="needs the spam data in LBI_DATA")
def test_peerpool_beats_pooling_on_spoiled_inboxes():
    cells = [comparison_cell("spam/user4", "spoiled", seed, Path(os.environ["LBI_DATA"]), {}) for seed in range(4)]
    accuracy = pd.DataFrame(cell["accuracy"] for cell in cells).mean()
    assert accuracy["PeerPool"] > accuracy["Pooling"] + 1
