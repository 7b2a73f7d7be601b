"""Properties of splits and of class alignment."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lbi_nb.data.domains import align_classes, array_domain, label_ids
from lbi_nb.data.splits import k_shot, split

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)
contents = st.lists(st.integers(0, 40), min_size=1, max_size=80)  # repeats are exact duplicates
ratios = st.sampled_from([(6, 2, 2), (5, 3, 2), (3, 1)])


def domain_of(contents):
    return array_domain(np.array(contents)[:, None], np.array(contents) % 4)


def values(domain):
    return set(domain.x[:, 0].tolist())


@seeded
@given(contents, ratios, seeds)
def test_a_split_deals_every_item_once_and_keeps_copies_together(contents, ratios, seed):
    domain = domain_of(contents)
    parts = split(domain, ratios, seed)
    assert sorted(item for part in parts for item in part.table.item) == sorted(domain.table.item)
    assert sum(len(values(part)) for part in parts) == len(set(contents))
    assert parts[0].classes == domain.classes
    assert parts[-1].table.equals(split(domain, ratios, seed)[-1].table)
    for label in range(4):
        counts = np.array([sum(value % 4 == label for value in values(part)) for part in parts])
        assert np.abs(counts - counts.sum() * np.array(ratios) / sum(ratios)).max() < 2


@seeded
@given(contents, st.integers(1, 6), seeds)
def test_shots_are_distinct_and_have_no_copy_in_the_rest(contents, k, seed):
    shots, rest = k_shot(domain_of(contents), k, seed)
    assert len(values(shots)) == len(shots) and values(shots) ^ values(rest) == set(contents)
    for label in range(4):
        distinct = {value for value in contents if value % 4 == label}
        assert len(values(shots) & distinct) == min(k, len(distinct))


words = st.lists(st.text("abcé", min_size=1, max_size=3), min_size=1, max_size=3)


@seeded
@given(st.lists(words, min_size=2, max_size=6, unique_by="".join), st.data())
def test_classes_meet_whatever_their_case_separator_and_order(names, data):
    def spelled(name):
        case = data.draw(st.sampled_from([str.lower, str.upper, str.title]))
        return case(data.draw(st.sampled_from(["", " ", "_", "-"])).join(name))

    order = data.draw(st.permutations(range(len(names))))
    classes = [spelled(name) for name in names[:-1]]  # the last class is the source's alone
    source = array_domain(np.zeros((len(names), 1)), [spelled(names[at]) for at in order])
    assert label_ids(source, classes).tolist() == [at if at < len(classes) else -1 for at in order]
    extra = source.table.label[order.index(len(classes))]
    assert align_classes(source, classes).table.label.tolist() == [[*classes, extra][at] for at in order]
