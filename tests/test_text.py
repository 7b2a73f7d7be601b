"The text loaders on the real files."

import os
from pathlib import Path

import numpy as np
import pytest

from lbi_nb.data.text import load_reviews, load_spam

pytestmark = pytest.mark.skipif("LBI_DATA" not in os.environ, reason="needs the data sets in LBI_DATA")
DATA = Path(os.environ.get("LBI_DATA", ""))


def test_spam_loses_its_253_repeats():
    spam = load_spam(DATA / "spam")
    assert spam.X.shape == (15 * 400 - 253, 152_543)
    assert len(set(spam.domain)) == 15


@pytest.mark.parametrize("layout, domain", [("processed_acl", "dvd"), ("sorted_data", "apparel")])
def test_the_official_review_layouts(layout, domain):
    reviews = load_reviews(DATA / "formats/blitzer" / layout)
    assert np.bincount(reviews.y).tolist() == [20, 20]
    assert set(reviews.domain) == {domain}
