"""Selects the classes to show when a figure cannot hold all of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

_BLOCK_ROWS = 256


def find_most_confused(labels: np.ndarray, predicted: np.ndarray, candidates: Sequence[int], count: int) -> list[int]:
    """Selects the classes that are most often confused with each other.

    Args:
        labels: The (N,) true class indices.
        predicted: The (N,) predicted class indices.
        candidates: The class indices to select from.
        count: The maximum number of classes.

    Returns:
        Class indices: those of the most often confused pairs first, and then the other candidates.
    """
    is_counted = (labels != predicted) & np.isin(labels, candidates) & np.isin(predicted, candidates)
    pair_counts = Counter(map(tuple, np.sort([labels[is_counted], predicted[is_counted]], axis=0).T.tolist()))
    pairs = sorted(pair_counts, key=lambda pair: (-pair_counts[pair], pair))
    return _take_distinct(chain(*pairs, candidates), count)


def count_confusions(labels: np.ndarray, predicted: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
    """Returns the (C, C) block of the confusion matrix for `class_indices`, with a row for each true class."""
    is_label, is_predicted = (classes[:, None] == np.array(class_indices)[None] for classes in (labels, predicted))
    return is_label.T.astype(int) @ is_predicted


def find_most_similar(matrix: np.ndarray, count: int) -> list[int]:
    """Returns `count` class indices, from the pairs that give each other the most probability in (K, K) `matrix`.

    It reads a block of rows at a time, so `matrix` may be memory-mapped.
    """
    similarities, nearest_classes = np.empty(len(matrix)), np.empty(len(matrix), int)
    for start in range(0, len(matrix), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = np.abs(matrix[rows] + matrix[:, rows].T)
        np.fill_diagonal(block[:, rows], -1)
        similarities[rows], nearest_classes[rows] = block.max(1), block.argmax(1)
    order = np.argsort(-similarities, kind="stable")
    return _take_distinct(np.column_stack([order, nearest_classes[order]]).ravel().tolist(), count)


def _take_distinct(class_indices: Iterable[int], count: int) -> list[int]:
    return list(dict.fromkeys(class_indices))[:count]
