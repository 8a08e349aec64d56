"""Estimates the error of the model in best/, without the optimism of having chosen its method on the same examples."""

from collections.abc import Sequence

import numpy as np

from jaxls.comparison.jackknife import assign_groups
from jaxls.comparison.method_results import MethodResults

_BLOCK_COUNT = 5


def estimate_selected_error(methods: Sequence[MethodResults], metric_name: str) -> float:
    """Scores each fifth of the test examples with the method whose `metric_name` is lowest on the other four."""
    group_sizes = np.bincount(assign_groups(methods[0].num_test_examples))
    blocks = np.arange(len(group_sizes)) % _BLOCK_COUNT

    def compute_block_sums(results: MethodResults, name: str) -> np.ndarray:
        """A group's share of a mean follows from the mean with and without it."""
        replicates = np.mean(list(results.replicates[name].values()), 0)
        remaining_sums = replicates * (group_sizes.sum() - group_sizes)
        return np.bincount(blocks, remaining_sums.sum() / max(len(group_sizes) - 1, 1) - remaining_sums)

    criteria, errors = (
        np.stack([compute_block_sums(each, name) for each in methods]) for name in (metric_name, "error")
    )
    choices = (criteria.sum(1, keepdims=True) - criteria).argmin(0)
    return float(errors[choices, np.arange(len(choices))].sum() / group_sizes.sum())
