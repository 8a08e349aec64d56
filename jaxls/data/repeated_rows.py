"""Finds the rows of a table that repeat far above chance, and those that are merely very common."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxls.data.split import compute_digests

_MIN_EXCESS_RATIO = 10  # of a row's other copies to their expected number
_FALSE_DISCOVERY_RATE = 0.1
_NEGLIGIBLE_COUNT = 1e-9
# A common row has this many copies, and either a large fraction of the table, or a small one and few peers.
_MIN_COMMON_COUNT, _LARGE_FRACTION, _SMALL_FRACTION = 10, 0.1, 0.01
_MAX_OUTLIER_COUNT, _OUTLIER_RATIO = 3, 4
_REDUNDANCY_SAMPLE_SIZE, _MAX_PARENT_COUNT, _MIN_ROWS_PER_PARENT_VALUE = 2000, 64, 4


class RepeatedRows(NamedTuple):
    """Each field is (N,)."""

    ids: np.ndarray  # equal for the copies of a row that repeats far above chance, and distinct for all other rows
    is_common: np.ndarray  # whether the row is so frequent, like a row of zeros, that new data will have it too


def find_repeated_rows(arrays: Sequence[np.ndarray], labels: np.ndarray) -> RepeatedRows:
    """Takes (n, columns) `arrays` with N rows in all, and their (N,) `labels`."""
    digests = np.concatenate([compute_digests(array) for array in arrays])
    _, first_rows, row_ids, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    is_common = _find_common_rows(counts)
    is_copied = (counts > 1) & ~is_common
    if is_copied.any():
        weights = np.where(is_common, 1, counts)  # a common row would make its values look frequent in other rows
        is_copied &= _exceeds_chance(weights, _compute_expected_counts(arrays, first_rows, weights))
    is_copy = is_copied[row_ids]
    if is_copy.any() and not _share_labels(row_ids[is_copy], labels[is_copy], labels):
        is_copy[:] = False
    return RepeatedRows(np.where(is_copy, first_rows[row_ids], np.arange(len(labels))), is_common[row_ids])


def _find_common_rows(counts: np.ndarray) -> np.ndarray:
    """Oversampling also gives rows with many copies, but it gives many such rows."""
    peer_count = np.sort(counts)[-_MAX_OUTLIER_COUNT - 1 :][0]
    is_outlier = (counts > _SMALL_FRACTION * counts.sum()) & (counts > _OUTLIER_RATIO * peer_count)
    return (counts >= _MIN_COMMON_COUNT) & (is_outlier | (counts > _LARGE_FRACTION * counts.sum()))


def _compute_expected_counts(arrays: Sequence[np.ndarray], first_rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns how often each distinct row would occur if the columns, other than redundant ones, were independent."""
    expected_counts = np.full(len(counts), float(counts.sum()))
    sample = slice(None, None, 1 + len(counts) // _REDUNDANCY_SAMPLE_SIZE)
    parents: list[np.ndarray] = []  # samples of the earlier columns that have few values
    for index in range(arrays[0].shape[1]):
        if expected_counts[counts > 1].max() < _NEGLIGIBLE_COUNT:
            break
        values = np.concatenate([array[:, index] for array in arrays])[first_rows]
        value_ids = np.unique(values, return_inverse=True)[1]
        sample_ids = np.unique(value_ids[sample], return_inverse=True)[1]
        if any(_determines_column(parent, sample_ids) for parent in parents):
            continue
        if len(parents) < _MAX_PARENT_COUNT and _MIN_ROWS_PER_PARENT_VALUE * (sample_ids.max() + 1) <= len(sample_ids):
            parents.append(sample_ids)
        expected_counts *= np.bincount(value_ids, counts)[value_ids] / counts.sum()
    return expected_counts


def _determines_column(parent_ids: np.ndarray, value_ids: np.ndarray) -> bool:
    mapping = np.zeros(parent_ids.max() + 1, value_ids.dtype)
    mapping[parent_ids] = value_ids
    return bool((mapping[parent_ids] == value_ids).all())


def _exceeds_chance(counts: np.ndarray, expected_counts: np.ndarray) -> np.ndarray:
    """Tests each row's number of other copies against a Poisson distribution (Benjamini and Hochberg, 1995)."""
    from scipy.special import gammainc  # here, because most data has no repeated rows and SciPy is slow to import

    is_excessive = (counts > 1) & (counts - 1 >= _MIN_EXCESS_RATIO * expected_counts)
    p_values = np.where(is_excessive, gammainc(np.maximum(counts - 1, 1), expected_counts), 1)
    order = np.argsort(p_values)
    is_significant = p_values[order] <= _FALSE_DISCOVERY_RATE * counts[order].cumsum() / counts.sum()
    return p_values <= p_values[order][is_significant].max(initial=-1)


def _share_labels(row_ids: np.ndarray, copy_labels: np.ndarray, all_labels: np.ndarray) -> bool:
    """Returns whether equal rows differ in label under half as often as any rows. If not, they are separate cases."""
    counts = np.bincount(row_ids)
    label_counts = np.unique(row_ids * (all_labels.max() + np.int64(1)) + copy_labels, return_counts=True)[1]
    agreement = (label_counts * (label_counts - 1)).sum() / (counts * (counts - 1)).sum()
    return bool(1 - agreement <= (1 - np.square(np.bincount(all_labels) / len(all_labels)).sum()) / 2)
