"The multi-source estimators as scikit-learn citizens, and on awkward sources."

import os
import pickle
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from lbi_nb.data.storage import InputError
from lbi_nb.data.synthetic import flip_labels, gaussian_sources, keep_labels
from lbi_nb.experiments.multisource import comparison_cell, peerpool_cell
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
def test_target_labels_are_read(method):
    right, wrong = (np.where(domain == "target", np.resize(labels, len(y)), y) for labels in (test.y, 1 - test.y))
    models = [method("target").fit(X, labels, domain=domain) for labels in (right, wrong)]
    margins = [model.decision_function(test.X) @ (2 * test.y - 1) for model in models]
    assert margins[0] > 1.1 * margins[1]


def with_target_labels(data, shares, count, seed=0):
    labels = keep_labels(data.y, data.domain, shares, seed).copy()
    rows = np.flatnonzero(data.domain == "target")[:count]
    labels[rows] = data.y[rows]
    return labels, data[np.setdiff1d(np.flatnonzero(data.domain == "target"), rows)]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("sources", [1, 2, 6])
def test_the_target_overrules_sources_that_share_a_fault(classes, sources):
    data = gaussian_sources([0.5] * sources, rows=240, columns=5, classes=classes)
    labels, rest = with_target_labels(data, {f"source{k}": 0.5 for k in range(sources)}, 60)
    labels = np.where(data.domain == "target", labels, (labels + 1) % classes)
    model = PeerPool("target").fit(data.X, labels, domain=data.domain)
    assert model.suspects_ == [f"source{k}" for k in range(sources)] and model.tied_ == []
    assert model.score(rest.X, rest.y) > 0.7


@pytest.mark.parametrize("count", [1, 3, 6])
def test_a_few_target_labels_overrule_nothing(count):
    for seed in range(8):
        data = gaussian_sources([1, 1], rows=150, seed=seed)
        labels, rest = with_target_labels(data, {"source0": 1, "source1": 1}, count)
        model = PeerPool("target").fit(data.X, labels, domain=data.domain)
        assert model.suspects_ == [] and model.score(rest.X, rest.y) > 0.75


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("sources, turned", [(2, [0]), (2, [1]), (4, [0, 3]), (40, range(20))])
def test_an_even_split_is_a_tie(classes, sources, turned):
    data = gaussian_sources([0.3] * sources, rows=100, columns=5, classes=classes)
    labels = np.where(np.isin(data.domain, [f"source{k}" for k in turned]), (data.y + 1) % classes, data.y)
    with pytest.warns(UserWarning, match="A tie"):
        model = PeerPool("target").fit(data.X, np.where(data.domain == "target", np.nan, labels), domain=data.domain)
    assert len(model.tied_) == sources and model.suspects_ == [] and not model.trust_.any()


@pytest.mark.parametrize("turned", [range(0, 60, 3), range(28), range(32, 60)])
def test_the_majority_of_many_sources_wins(turned):
    data, names = gaussian_sources([0.3] * 60, rows=60, columns=5), [f"source{k}" for k in turned]
    labels = np.where(data.domain == "target", np.nan, flip_labels(data.y, data.domain, dict.fromkeys(names, 1)))
    assert PeerPool("target").fit(data.X, labels, domain=data.domain).suspects_ == sorted(names)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("units", [1e-4, 300, np.geomspace(1e-3, 1e3, 5)])
def test_peerpool_ignores_the_units_of_the_features(form, units):
    expected = PeerPool("target").fit(X, y, domain=domain).decision_function(test.X)
    model = PeerPool("target").fit(form((X + 7) * units), y, domain=domain)
    assert model.decision_function(form((test.X + 7) * units)) == pytest.approx(expected, abs=0.01)


def skewed(data, shares, rng):
    "`data` with class 1 at the given share of each named domain."
    share = pd.Series(data.domain).map(shares).fillna(0.5).to_numpy()
    return data[rng.random(len(share)) < np.where(data.y == 1, share, 1 - share) / np.maximum(share, 1 - share)]


def test_other_class_shares_cost_nothing_and_make_no_suspect():
    gains = []
    for seed in range(5):
        shares = {"source0": 0.93, "source1": 0.15, "target": 0.95}
        data = skewed(gaussian_sources([1] * 4, seed=seed), shares, np.random.default_rng(seed))
        labels, target = with_target_labels(data, {f"source{k}": 0.3 for k in range(4)}, 0, seed)
        ours, pooled = (method("target").fit(data.X, labels, domain=data.domain) for method in (PeerPool, Pooling))
        assert ours.suspects_ == []
        gains.append(ours.score(target.X, target.y) - pooled.score(target.X, target.y))
    assert min(gains) > 0 and np.mean(gains) > 0.04


@every
@pytest.mark.filterwarnings("ignore:-1 beside 0 and 1", "ignore:Every target row")
@pytest.mark.parametrize("names", [[0, 1], [1, 2], ["no", "yes"]])
def test_minus_one_is_no_label(method, names):
    labels = np.where(np.isnan(y), -1, np.array(names, dtype=object)[np.nan_to_num(y).astype(int)])
    model, expected = (method("target").fit(X, given, domain=domain) for given in (labels, y))
    assert model.classes_.tolist() == names
    assert model.score(X, labels) == expected.score(X, y)


@pytest.mark.parametrize("method", [PeerPool, Pooling, ASVM])
def test_the_estimator_decides_what_features_will_do(method):
    frame = pd.DataFrame(np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X), columns=list("abcde"))
    trees, in_target = HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=5), domain == "target"
    texts = [" ".join(f"{name}{value > 0}" for name, value in zip("abcde", row, strict=True)) for row in X]
    for base, rows in [
        (trees, frame.to_numpy()),
        (trees, frame.assign(a=pd.cut(frame.a, 6, labels=list("uvwxyz")))),
        (make_pipeline(SimpleImputer(), LogisticRegression()), frame),
        (make_pipeline(CountVectorizer(), LogisticRegression()), np.array(texts)),
    ]:
        assert method("target", base).fit(rows, y, domain=domain).score(rows[in_target], test.y) > 0.7
    with pytest.raises(ValueError, match="NaN"):
        method("target", LogisticRegression()).fit(frame, y, domain=domain)


def test_the_vote_holds_one_source_at_a_time():
    data = gaussian_sources([1] * 60, rows=50, columns=5, classes=20)
    tracemalloc.start()
    PWMSTL("target").fit(data.X, np.where(data.domain == "target", np.nan, data.y), domain=data.domain).predict(data.X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * 3050 * 20 * 8 / 2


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
        ({"y": np.where(domain == "target", -1, y)}, "both -1 and NaN"),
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
    cells = [("spam/user4", "spoiled", seed, Path(os.environ["LBI_DATA"])) for seed in range(4)]
    accuracy = pd.DataFrame(comparison_cell(*cell, {})["accuracy"] | peerpool_cell(*cell)["accuracy"] for cell in cells)
    assert accuracy["PeerPool"].mean() > accuracy["Pooling"].mean() + 1
