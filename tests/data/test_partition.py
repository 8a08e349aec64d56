import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxls.data.partition import assign_parts, hold_out_groups


@pytest.mark.parametrize("group_count", [300, 8000])
@pytest.mark.parametrize("fractions", [[0.2] * 5, [0.85, 0.15]])
def test_assign_parts_with_unequal_groups_of_mixed_labels_keeps_the_class_proportions(group_count, fractions):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(group_count), rng.geometric(0.2, group_count)))
    labels = rng.choice(3, len(groups), p=[0.8, 0.15, 0.05])
    parts = assign_parts(labels, groups, fractions)
    assert len(set(zip(groups, parts, strict=True))) == group_count
    for label in range(3):
        assert_allclose(np.bincount(parts[labels == label]) / np.sum(labels == label), fractions, atol=0.02)


def test_assign_parts_with_as_many_groups_as_parts_leaves_none_empty():
    groups = np.repeat(np.arange(5), [50, 3, 2, 1, 1])
    assert set(assign_parts(groups, groups, [0.2] * 5)) == set(range(5))


@pytest.mark.parametrize("seed", range(20))
def test_hold_out_groups_of_any_count_leaves_every_class_and_holds_out_a_group(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(8), rng.integers(2, 9, 8))
    labels = np.where(rng.random(len(groups)) < 0.05, 3, np.minimum(groups // 2, 2))
    is_held_out = hold_out_groups(labels, groups, rng.integers(1, len(groups)))
    assert is_held_out.any()
    assert set(labels[~is_held_out]) == set(labels)
    assert set(groups[is_held_out]).isdisjoint(groups[~is_held_out])
