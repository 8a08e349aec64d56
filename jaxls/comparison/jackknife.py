"""A grouped jackknife over test examples, which estimates the variance that comes from the finite test set."""

import numpy as np

from jaxls.evaluation.calibration import CALIBRATION_BINS, assign_calibration_bins
from jaxls.evaluation.metrics import (
    MeanOf,
    Metric,
    compute_aurc,
    compute_balanced_accuracy,
    compute_ece,
    compute_pnorm_aurc,
)
from jaxls.evaluation.per_example import PerExampleMetrics

_MAX_GROUPS = 100


def assign_groups(num_examples: int) -> np.ndarray:
    """Returns the (N,) group index of each test example.

    The assignment is the same for every run, so that runs stay paired. It is shuffled, because a test set may be
    sorted by class.
    """
    return np.random.default_rng(0).permutation(num_examples) % _MAX_GROUPS


def compute_replicates(metric: Metric, values: PerExampleMetrics, groups: np.ndarray) -> np.ndarray:
    """Computes a metric with each group left out in turn.

    Args:
        metric: A metric that has a `compute` function.
        values: The per-example values, each (N,).
        groups: The (N,) group indices, in [0, G).

    Returns:
        The (G,) replicates. Accuracies become error rates, so that lower is better.
    """
    assert metric.compute is not None
    if isinstance(metric.compute, MeanOf):
        replicates = compute_mean_replicates(getattr(values, metric.compute.field), groups)
    elif metric.compute is compute_ece:
        replicates = _compute_ece_replicates(values, groups)
    elif metric.compute is compute_aurc:
        replicates = _compute_aurc_replicates(values.confidence, values.correct, groups)
    elif metric.compute is compute_pnorm_aurc:
        replicates = _compute_aurc_replicates(values.pnorm_confidence, values.correct, groups)
    elif metric.compute is compute_balanced_accuracy:
        replicates = _compute_balanced_accuracy_replicates(values, groups)
    else:
        replicates = np.array([metric.compute(values.select(groups != group)) for group in np.unique(groups)])
    return 1 - replicates if metric.higher_is_better else replicates


def compute_mean_replicates(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the (G,) means of (N,) `values` with each of the (N,) `groups` left out in turn."""
    return (values.sum() - np.bincount(groups, values)) / _count_remaining(groups)


def _compute_ece_replicates(values: PerExampleMetrics, groups: np.ndarray) -> np.ndarray:
    gaps = np.zeros((groups.max() + 1, CALIBRATION_BINS))
    np.add.at(gaps, (groups, assign_calibration_bins(values.confidence)), values.correct - values.confidence)
    return np.abs(gaps.sum(0) - gaps).sum(1) / _count_remaining(groups)


def _compute_balanced_accuracy_replicates(values: PerExampleMetrics, groups: np.ndarray) -> np.ndarray:
    sums = np.zeros((groups.max() + 1, values.label.max() + 1, 2))
    np.add.at(sums, (groups, values.label), np.column_stack([values.correct, np.ones(len(groups))]))
    correct_counts, counts = np.moveaxis(sums.sum(0) - sums, -1, 0)
    return (correct_counts / np.maximum(counts, 1)).sum(1) / np.maximum(np.count_nonzero(counts, 1), 1)


def _compute_aurc_replicates(confidence: np.ndarray, correct: np.ndarray, groups: np.ndarray) -> np.ndarray:
    # One sort serves all groups. Ties are broken by the random group index, which adds no bias.
    order = np.lexsort((groups, -confidence))
    errors, groups = 1.0 - correct[order], groups[order]
    # The area is a weighted sum of the errors, whose weights depend only on the number of remaining examples.
    counts = _count_remaining(groups)
    weights = {count: (1 / np.arange(count, 0, -1)).cumsum()[::-1] / count for count in set(counts)}
    return np.array([(errors[groups != group] * weights[count]).sum() for group, count in enumerate(counts)])


def _count_remaining(groups: np.ndarray) -> np.ndarray:
    """Returns the (G,) number of examples outside each group, at least 1."""
    return np.maximum(len(groups) - np.bincount(groups), 1)
