"""Estimates the error of the model in best/, without the optimism of having chosen its method on the same examples."""

from collections.abc import Sequence

import numpy as np

from jaxls.comparison.jackknife import assign_blocks
from jaxls.comparison.method_results import MethodResults

_PART_COUNT = 5


def estimate_selected_error(methods: Sequence[MethodResults], metric_name: str) -> float:
    """Scores each fifth of the test examples with the method whose `metric_name` is lowest on the other four."""
    block_sizes = np.bincount(assign_blocks(methods[0].num_test_examples, methods[0].test_groups))
    parts = np.arange(len(block_sizes)) % _PART_COUNT

    def compute_part_sums(results: MethodResults, name: str) -> np.ndarray:
        """A block's share of a mean follows from the mean with and without it."""
        replicates = np.mean(list(results.replicates[name].values()), 0)
        remaining_sums = replicates * (block_sizes.sum() - block_sizes)
        return np.bincount(parts, remaining_sums.sum() / max(len(block_sizes) - 1, 1) - remaining_sums)

    criteria, errors = (
        np.stack([compute_part_sums(each, name) for each in methods]) for name in (metric_name, "error")
    )
    choices = (criteria.sum(1, keepdims=True) - criteria).argmin(0)
    return float(errors[choices, np.arange(len(choices))].sum() / block_sizes.sum())
