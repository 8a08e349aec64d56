"""Calibration error, and the temperature that reduces it."""

import ml_dtypes
import numpy as np

from jaxls.data.partition import assign_parts

CALIBRATION_BINS = 15
TEMPERATURE_BOUNDS = (0.05, 20.0)
_FOLD_COUNT = 5
_MAX_ERROR_GAP = 0.05
# One number needs no more: a fit takes a sample of about this many logits, and at least this many examples.
_MAX_FITTED_LOGITS, _MIN_FITTED_EXAMPLES = 1 << 23, 2000


def assign_calibration_bins(confidence: np.ndarray) -> np.ndarray:
    """Returns the index of each confidence among bins of equal width that include their upper edge."""
    return np.digitize(confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Returns the mean gap between (N,) `confidence` and `correct` over the bins (Naeini et al., 2015)."""
    return float(np.abs(np.bincount(assign_calibration_bins(confidence), correct - confidence)).sum() / len(correct))


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the divisor of the logits, from 0.05 to 20, that minimizes the NLL (Guo et al., 2017).

    N examples cannot show an error rate far below 1/N. So, as in Platt scaling, each label yields 1/(N + 2) of its
    mass to the strongest other class. Without that, a small set with no mistakes would send the temperature to zero.

    Args:
        logits: (N, K). A masked class, at -inf or the lowest finite value, changes nothing. An example whose label is
            masked, or is the only class, says nothing about the temperature and is left out.
        labels: (N,) class indices.
    """
    logits, labels = np.asarray(logits), np.asarray(labels, np.intp)
    lowest = ml_dtypes.finfo(logits.dtype).min if logits.dtype.kind not in "iu" else -np.inf
    is_present = logits > lowest
    is_usable = is_present[np.arange(len(labels)), labels] & (is_present.sum(-1) > 1)
    is_present, labels, rows = is_present[is_usable], labels[is_usable], np.arange(is_usable.sum())
    logits = np.where(is_present, logits[is_usable].astype(np.float64), -np.inf)
    logits -= logits.max(-1, keepdims=True)
    finite_logits = np.where(is_present, logits, 0)
    if not finite_logits.any():
        return 1.0
    other_logits = logits.copy()
    other_logits[rows, labels] = -np.inf
    epsilon = 1 / (len(labels) + 2)
    target = (1 - epsilon) * logits[rows, labels].mean() + epsilon * other_logits.max(-1).mean()

    def compute_excess(log_temperature: float) -> float:
        """The loss is convex in 1/T, and least where the logit that the model expects equals the target's."""
        weights = np.exp(logits / np.exp(log_temperature))
        return np.mean(np.einsum("nk,nk->n", weights, finite_logits) / weights.sum(-1)) - target

    low, high = np.log(TEMPERATURE_BOUNDS)
    if compute_excess(low) <= 0 or compute_excess(high) >= 0:
        return TEMPERATURE_BOUNDS[int(compute_excess(low) > 0)]
    from scipy.optimize import brentq  # here, because prediction imports this module and should not wait for SciPy

    return float(np.exp(brentq(compute_excess, low, high, xtol=1e-6)))


def fit_sampled_temperature(logits: np.ndarray, labels: np.ndarray, ids: np.ndarray | None = None) -> float:
    """`fit_temperature` on a bounded sample of the shuffled `ids`, by default of all examples."""
    ids = _shuffle_ids(len(labels)) if ids is None else ids
    ids = ids[: max(_MAX_FITTED_LOGITS // logits.shape[1], _MIN_FITTED_EXAMPLES)]
    return fit_temperature(logits[ids], labels[ids])


def cross_fit_temperatures(logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Returns (N,) temperatures for (N, K) logits, each fitted without its example and its group in (N,) `groups`."""
    ids, temperatures = _shuffle_ids(len(labels)), np.empty(len(labels))
    folds = np.arange(len(ids)) % _FOLD_COUNT
    if groups is not None:
        folds = assign_parts(labels, groups, [1 / _FOLD_COUNT] * _FOLD_COUNT)[ids]
    for fold in np.unique(folds):
        temperatures[ids[folds == fold]] = fit_sampled_temperature(logits, labels, ids[folds != fold])
    return temperatures


def is_validation_noisier(validation_error: float, test_logits: np.ndarray, test_labels: np.ndarray) -> bool:
    """Returns whether `validation_error` exceeds the test error by more than chance and fewer training rows explain."""
    max_standard_error = 0.5 / len(test_labels) ** 0.5
    return bool(
        validation_error - np.mean(test_logits.argmax(1) != test_labels) > _MAX_ERROR_GAP + 3 * max_standard_error
    )


def _shuffle_ids(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # a stream that is frozen across NumPy's versions
