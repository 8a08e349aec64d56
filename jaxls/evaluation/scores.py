"""The formulas of the metrics that are neither a plain mean nor about calibration."""

import numpy as np

from jaxls.evaluation.per_example import compute_log_probabilities


def compute_risk_coverage_area(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Returns the error among the k most confident of N examples, averaged over k (Geifman et al., 2019)."""
    _, tie_index, tie_sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    # Equally confident examples get their mean error, which is the average over all their orders.
    errors = np.repeat(np.bincount(tie_index, 1.0 - correct) / tie_sizes, tie_sizes)
    return float(np.mean(errors.cumsum() / np.arange(1, len(correct) + 1)))


def compute_vote_cross_entropy(logits: np.ndarray, votes: np.ndarray) -> float:
    """Returns the cross-entropy from (N, K) logits to normalized (N, K) vote counts (Peterson et al., 2019)."""
    targets = votes / votes.sum(-1, keepdims=True)
    return float(-(targets * np.where(targets > 0, compute_log_probabilities(logits), 0)).sum(-1).mean())


def compute_memorization(predicted_classes: np.ndarray, given_labels: np.ndarray, source_labels: np.ndarray) -> float:
    """Returns the fraction of the wrongly labeled examples that are predicted as that label, or 0 if there are none."""
    is_wrong = given_labels != source_labels
    return float((predicted_classes == given_labels)[is_wrong].mean()) if is_wrong.any() else 0.0
