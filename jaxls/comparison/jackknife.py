"""A jackknife over blocks of test examples, which estimates the variance that comes from the finite test set."""

import numpy as np

from jaxls.data.partition import number_groups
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

_MAX_BLOCKS = 100


def assign_blocks(num_examples: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Returns the (N,) block index of each test example. Each of the (N,) `groups` lies within one block.

    The assignment is the same for every run, so that runs stay paired. It is shuffled, because a test set may be
    sorted by class.
    """
    ids = np.arange(num_examples) if groups is None else number_groups(groups)
    return (np.random.default_rng(0).permutation(ids.max() + 1) % _MAX_BLOCKS)[ids]


def compute_design_effect(correct: np.ndarray, groups: np.ndarray) -> float:
    """Returns how many examples of the (N,) `groups` are worth one independent example, given (N,) `correct`."""
    residuals, ids = correct - correct.mean(), number_groups(groups)
    max_effect = np.square(np.bincount(ids)).sum() / len(ids)  # if the members of a group always agree
    if not residuals.any():
        return float(max_effect)
    return float(np.clip(np.square(np.bincount(ids, residuals)).sum() / np.square(residuals).sum(), 1, max_effect))


def compute_replicates(metric: Metric, values: PerExampleMetrics, blocks: np.ndarray) -> np.ndarray:
    """Computes a metric with each block left out in turn.

    Args:
        metric: A metric that has a `compute` function.
        values: The per-example values, each (N,).
        blocks: The (N,) block indices, in [0, G).

    Returns:
        The (G,) replicates. Accuracies become error rates, so that lower is better.
    """
    assert metric.compute is not None
    if isinstance(metric.compute, MeanOf):
        replicates = compute_mean_replicates(getattr(values, metric.compute.field), blocks)
    elif metric.compute is compute_ece:
        replicates = _compute_ece_replicates(values, blocks)
    elif metric.compute is compute_aurc:
        replicates = _compute_aurc_replicates(values.confidence, values.correct, blocks)
    elif metric.compute is compute_pnorm_aurc:
        replicates = _compute_aurc_replicates(values.pnorm_confidence, values.correct, blocks)
    elif metric.compute is compute_balanced_accuracy:
        replicates = _compute_balanced_accuracy_replicates(values, blocks)
    else:
        replicates = np.array([metric.compute(values.select(blocks != block)) for block in np.unique(blocks)])
    return 1 - replicates if metric.higher_is_better else replicates


def compute_mean_replicates(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Returns the (G,) means of (N,) `values` with each of the (N,) `blocks` left out in turn."""
    return (values.sum() - np.bincount(blocks, values)) / _count_remaining(blocks)


def _compute_ece_replicates(values: PerExampleMetrics, blocks: np.ndarray) -> np.ndarray:
    gaps = np.zeros((blocks.max() + 1, CALIBRATION_BINS))
    np.add.at(gaps, (blocks, assign_calibration_bins(values.confidence)), values.correct - values.confidence)
    return np.abs(gaps.sum(0) - gaps).sum(1) / _count_remaining(blocks)


def _compute_balanced_accuracy_replicates(values: PerExampleMetrics, blocks: np.ndarray) -> np.ndarray:
    sums = np.zeros((blocks.max() + 1, values.label.max() + 1, 2))
    np.add.at(sums, (blocks, values.label), np.column_stack([values.correct, np.ones(len(blocks))]))
    correct_counts, counts = np.moveaxis(sums.sum(0) - sums, -1, 0)
    return (correct_counts / np.maximum(counts, 1)).sum(1) / np.maximum(np.count_nonzero(counts, 1), 1)


def _compute_aurc_replicates(confidence: np.ndarray, correct: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    # One sort serves all blocks. Ties are broken by the random block index, which adds no bias.
    order = np.lexsort((blocks, -confidence))
    errors, blocks = 1.0 - correct[order], blocks[order]
    # The area is a weighted sum of the errors, whose weights depend only on the number of remaining examples.
    counts = _count_remaining(blocks)
    weights = {count: (1 / np.arange(count, 0, -1)).cumsum()[::-1] / count for count in set(counts)}
    return np.array([(errors[blocks != block] * weights[count]).sum() for block, count in enumerate(counts)])


def _count_remaining(blocks: np.ndarray) -> np.ndarray:
    """Returns the (G,) number of examples outside each block, at least 1."""
    return np.maximum(len(blocks) - np.bincount(blocks), 1)
