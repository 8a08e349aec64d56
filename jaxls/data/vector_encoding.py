"""Fits the encoding of (N, D) vectors, which is the same whether they come from a table or from an array.

A number becomes a piecewise-linear code between its quantiles (Gorishniy et al. 2022), beside its own clipped value. So
no outlier or long tail can hide its other values. A column of two values, such as a one-hot feature, stays 0 or 1, so
weight decay shrinks a rare category. The many like-scaled features of an embedding share one scale instead.
"""

from typing import NamedTuple

import numpy as np

from jaxls.data.preprocessing import Bins, Normalization

_MAX_BIN_COUNT, _MIN_BIN_COUNT = 16, 2
_MAX_TOTAL_BIN_COUNT = 2048
_CLIPPED_QUANTILES = (0.01, 0.99)  # of the distinct values
# The standard deviation of a clipped number, and the length of the path that its code follows from end to end.
_CLIPPED_STD, _CODE_LENGTH = 0.7, 2.0
_MIN_EMBEDDING_SIZE = 64
_MAX_EMBEDDING_RANGE_RATIO = 8  # to the median range of the features
_UNCLIPPED = float(np.finfo(np.float32).max)
_UNUSED_BIN = (0.0, 0.0, 1.0)  # for a fold with fewer distinct values than the layout has bins
_CHUNK_ROW_COUNT = 1024


class VectorEncoding(NamedTuple):
    """Holds the layout in which D columns become F features. Every fold of a comparison fits the same layout."""

    is_embedding: np.ndarray  # (D,)
    bin_counts: np.ndarray  # (D,) features that each column has beside its own value
    max_bin_count: int

    @property
    def feature_count(self) -> int:
        return len(self.bin_counts) + int(self.bin_counts.sum())

    def fit_normalization(self, vectors: np.ndarray) -> Normalization:
        """Returns the bins, scales and means that suit the (N, D) training `vectors`. NaN is a missing value."""
        embedding = vectors[:, self.is_embedding]
        shared_std = fit_scale(embedding, scales_each_feature=False).std[0] if embedding.size else 1
        features = []
        for index, is_embedding in enumerate(self.is_embedding):
            intervals = [(-_UNCLIPPED, _UNCLIPPED, shared_std)] if is_embedding else self._fit_column(vectors, index)
            features += [(index, *interval) for interval in intervals]
        indices, lows, highs, scales = np.array(features).T
        bins = Bins(indices.astype(np.int32), lows.astype(np.float32), highs.astype(np.float32))
        scales = scales.clip(np.finfo(np.float32).tiny, _UNCLIPPED).astype(np.float32)
        return Normalization(_compute_mean(bins, vectors), scales, bins)

    def _fit_column(self, vectors: np.ndarray, index: int) -> list[tuple[float, float, float]]:
        """Returns the low end, the high end and the divisor of each feature of one column."""
        (values, distinct_values), bin_count = _sort_values(vectors[:, index]), self.bin_counts[index]
        low, high = np.quantile(distinct_values, _CLIPPED_QUANTILES, method="nearest")
        if len(distinct_values) <= 2:
            return [(low, high, high - low or 1), *[_UNUSED_BIN] * bin_count]
        std = values.clip(low, high).std()
        if not bin_count:
            return [(low, high, std)]
        edges = _select_edges(values, distinct_values, self.max_bin_count)
        edges = edges[np.linspace(0, len(edges) - 1, min(len(edges), bin_count + 1)).round().astype(int)]
        scales = np.diff(edges) * np.sqrt(len(edges) - 1) / _CODE_LENGTH
        bins = zip(edges[:-1], edges[1:], scales, strict=True)
        return [(low, high, std / _CLIPPED_STD), *bins, *[_UNUSED_BIN] * (bin_count - len(scales))]


def fit_scale(vectors: np.ndarray, *, scales_each_feature: bool, target_std: float = 1) -> Normalization:
    """Returns the normalization that centers (N, D) `vectors` and scales them to `target_std`, each or on average."""
    is_present = ~np.isnan(vectors)
    counts = np.maximum(is_present.sum(0), 1)
    mean = (vectors.sum(0, np.float64, where=is_present) / counts).astype(np.float32)
    variance = np.square(vectors - mean, dtype=np.float64).sum(0, where=is_present) / counts
    variance = variance if scales_each_feature else np.full_like(variance, variance.mean())
    return Normalization(mean, (np.sqrt(np.where(variance > 0, variance, 1)) / target_std).astype(np.float32))


def find_embedding_columns(vectors: np.ndarray) -> np.ndarray:
    """Returns (D,) whether each column of `vectors` is part of an embedding: one of many numbers on a like scale."""
    low, high = np.fmin.reduce(vectors), np.fmax.reduce(vectors)
    is_number = ((vectors > low) & (vectors < high)).any(0)
    ranges = high.astype(np.float64) - low
    if is_number.sum() < _MIN_EMBEDDING_SIZE:
        return np.zeros_like(is_number)
    ratios = ranges / np.median(ranges[is_number])
    is_member = is_number & (ratios <= _MAX_EMBEDDING_RANGE_RATIO) & (ratios >= 1 / _MAX_EMBEDDING_RANGE_RATIO)
    if is_member.sum() < max(_MIN_EMBEDDING_SIZE, 3 * is_number.sum() / 4):
        return np.zeros_like(is_number)
    return is_member | ~(ranges > 0)


def fit_encoding(vectors: np.ndarray, *, piecewise: bool = True) -> VectorEncoding | None:
    """Returns the encoding of the (N, D) training `vectors`, or `None` if they are all one embedding.

    Without `piecewise`, each column gives only its clipped value, so that F is D.
    """
    is_embedding = find_embedding_columns(vectors)
    if is_embedding.all():
        return None
    columns = {index: _sort_values(vectors[:, index]) for index in np.flatnonzero(~is_embedding) if piecewise}
    numbers = {index: column for index, column in columns.items() if len(column[1]) > 2}
    max_bin_count = int(np.clip(_MAX_TOTAL_BIN_COUNT // max(1, len(numbers)), _MIN_BIN_COUNT, _MAX_BIN_COUNT))
    bin_counts = np.zeros(vectors.shape[1], int)
    for index, column in numbers.items():
        bin_counts[index] = len(_select_edges(*column, max_bin_count)) - 1
    return VectorEncoding(is_embedding, bin_counts, max_bin_count)


def _compute_mean(bins: Bins, vectors: np.ndarray) -> np.ndarray:
    """Returns the (F,) mean of the features that are present."""
    sums, counts = np.zeros((2, len(bins.columns)))
    for chunk in np.split(vectors, range(_CHUNK_ROW_COUNT, len(vectors), _CHUNK_ROW_COUNT)):
        features = bins.apply(chunk)
        is_present = ~np.isnan(features)
        sums += features.sum(0, np.float64, where=is_present)
        counts += is_present.sum(0)
    return (sums / np.maximum(counts, 1)).astype(np.float32)


def _sort_values(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values that are present, or a zero if none is, and the distinct ones."""
    values = np.sort(column[~np.isnan(column)]).astype(np.float64)
    values = values if len(values) else np.zeros(1)
    return values, values[np.diff(values, prepend=-np.inf) > 0]


def _select_edges(values: np.ndarray, distinct_values: np.ndarray, bin_count: int) -> np.ndarray:
    edges = np.unique(np.quantile(values, np.linspace(0, 1, bin_count + 1), method="nearest"))
    if len(edges) > bin_count // 2 + 1:
        return edges
    # A value such as zero fills most quantiles, so the other bins divide the distinct values.
    return np.union1d(
        edges, np.quantile(distinct_values, np.linspace(0, 1, bin_count + 3 - len(edges)), method="nearest")
    )
