"""Distinguishes duplicated vectors from vectors that are equal by chance, as rows of a few categories often are."""

import numpy as np

from jaxls.data.split import compute_digests

# Equal vectors are duplicates if independent features would give fewer than this many of them.
_MAX_EXPECTED_COUNT = 1e-3


def compute_vector_digests(*arrays: np.ndarray) -> list[np.ndarray]:
    """Returns (N,) uint64 digests for each (N, D) array. Only duplicates, in any of the arrays, share a digest."""
    digests = np.concatenate([compute_digests(array) for array in arrays])
    _, first_rows, group_ids, sizes = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    expected_counts = np.where(sizes > 1, float(len(sizes)), 0)
    for index in range(arrays[0].shape[1]):
        if expected_counts.max() < _MAX_EXPECTED_COUNT:
            break
        values = np.concatenate([array[:, index] for array in arrays])[first_rows]
        _, value_ids, value_counts = np.unique(values, return_inverse=True, return_counts=True)
        expected_counts *= value_counts[value_ids] / len(sizes)
    (chance_rows,) = np.nonzero(expected_counts[group_ids] >= _MAX_EXPECTED_COUNT)
    digests[chance_rows] += chance_rows.astype(np.uint64)
    return np.split(digests, np.cumsum([len(array) for array in arrays[:-1]], dtype=int))
