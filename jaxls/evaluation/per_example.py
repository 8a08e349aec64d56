"""Reduces held-out logits to a few values for each example, from which every metric is computed."""

from typing import NamedTuple

import numpy as np

_MAX_CHUNK_LOGITS = 1 << 20  # float64 copies of a large test set would take gigabytes


class PerExampleMetrics(NamedTuple):
    """Each field is (N,)."""

    correct: np.ndarray
    in_top5: np.ndarray
    nll: np.ndarray
    brier: np.ndarray
    confidence: np.ndarray
    pnorm_confidence: np.ndarray  # the largest centered logit over their 2-norm (Cattelan and Silva 2024)
    label: np.ndarray
    predicted: np.ndarray

    def select(self, ids: np.ndarray) -> PerExampleMetrics:
        return PerExampleMetrics(*(values[ids] for values in self))


def compute_per_example_metrics(
    logits: np.ndarray, labels: np.ndarray, temperature: float | np.ndarray = 1.0
) -> PerExampleMetrics:
    """Takes (N, K) logits, (N,) class indices, and a temperature that is a scalar or (N,)."""
    row_count, temperatures = max(1, _MAX_CHUNK_LOGITS // logits.shape[-1]), np.broadcast_to(temperature, len(labels))
    chunks = (slice(start, start + row_count) for start in range(0, len(labels), row_count))
    results = [_compute_chunk(logits[chunk], labels[chunk], temperatures[chunk, None]) for chunk in chunks]
    return PerExampleMetrics(*map(np.concatenate, zip(*results, strict=True)))


def compute_log_probabilities(logits: np.ndarray, temperature: float | np.ndarray = 1.0) -> np.ndarray:
    """Returns the log-softmax of (..., K) `logits` over `temperature`, in float64."""
    scaled = np.asarray(logits, np.float64) / temperature  # SciPy's `log_softmax` takes 0.3 s to import
    shifted = scaled - scaled.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _compute_chunk(logits: np.ndarray, labels: np.ndarray, temperatures: np.ndarray) -> PerExampleMetrics:
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels, np.intp)[:, None]
    label_logit = np.take_along_axis(logits, labels, -1)
    # A tie goes to the earlier class, as in argmax. The negations make NaN incorrect.
    rank = np.where(np.arange(logits.shape[-1]) < labels, ~(logits < label_logit), ~(logits <= label_logit)).sum(-1)
    log_probs = compute_log_probabilities(logits, temperatures)
    probs = np.exp(log_probs)
    nll = -np.take_along_axis(log_probs, labels, -1)[:, 0]
    brier = np.square(probs).sum(-1) - 2 * np.exp(-nll) + 1
    confidences = (probs.max(-1), _compute_pnorm_confidence(logits))
    return PerExampleMetrics(rank == 0, rank < 5, nll, brier, *confidences, labels[:, 0], logits.argmax(-1))


def _compute_pnorm_confidence(logits: np.ndarray) -> np.ndarray:
    """A masked class, whose logit is -inf, is ignored."""
    is_present = np.isfinite(logits)
    means = logits.sum(-1, where=is_present) / np.maximum(is_present.sum(-1), 1)
    centered = np.where(is_present, logits - means[:, None], 0)
    return centered.max(-1) / np.maximum(np.linalg.norm(centered, axis=-1), 1e-30)
