"""Finds resized and recompressed copies among the signatures of N images, in O(N log N) time.

Two images are copies if they are much closer to each other than either is to its similar images. So the threshold is
strict for product photos that all look alike, and lenient for varied scenes. Distances are integers, which floats hold
exactly.
"""

import numpy as np

from jaxls.data.partition import find_components
from jaxls.data.signatures import PATTERN_NORM

# An image's scale is its squared distance to the 20th nearest of 1,000 images.
_REFERENCE_COUNT, _REFERENCE_RANK = 1000, 20
_MIN_SCALE = 0.06 * PATTERN_NORM**2  # for an image whose nearest references are all its own copies
_MAX_RELATIVE_DISTANCE = 0.033
_MAX_COLOR_DIFFERENCE, _MAX_CONTRAST_RATIO = 8, 1.25
_HASH_COUNT, _HASH_BITS, _WINDOW_SIZE = 16, 32, 4
_MAX_UNCHECKED_SIZE = 10
_CHUNK_SIZE = 2048


def find_image_copies(signatures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Takes (N,) `signatures` and `labels`, and returns (N,) ids that are equal for the copies of an image."""
    indices = np.arange(len(signatures))
    (patterned,) = np.nonzero(signatures["pattern"].any(1))
    if len(patterned) < 2 or not (pairs := patterned[_find_pairs(signatures[patterned])]).size:
        return indices
    components = find_components(pairs[0], pairs[1], len(indices))
    return np.where(_find_look_alikes(components, labels), len(indices) + indices, components)


def _find_pairs(signatures: np.ndarray) -> np.ndarray:
    """Returns (2, E) indices of copies. Sorting by a hash of random hyperplanes makes them neighbors."""
    patterns = signatures["pattern"].astype(np.float32)
    squared_norms = np.einsum("nd,nd->n", patterns, patterns)
    max_distances = _MAX_RELATIVE_DISTANCE * _compute_scales(patterns, squared_norms)
    center = patterns.mean(0, np.float64).round().astype(np.float32)
    rng, pairs = np.random.RandomState(0), []  # a stream that NumPy keeps stable
    for _ in range(_HASH_COUNT):
        planes = rng.choice([-1, 1], (patterns.shape[1], _HASH_BITS)).astype(np.float32)
        hashes = np.packbits(patterns @ planes > (center @ planes)[None], axis=1).view(">u4")[:, 0]
        order = np.argsort(hashes, kind="stable")
        ordered, norms, limits = patterns[order], squared_norms[order], max_distances[order]
        for gap in range(1, min(_WINDOW_SIZE + 1, len(order))):
            distances = norms[gap:] + norms[:-gap] - 2 * np.einsum("nd,nd->n", ordered[gap:], ordered[:-gap])
            (starts,) = np.nonzero(distances <= np.minimum(limits[gap:], limits[:-gap]))
            pairs.append(np.minimum(order[starts], order[starts + gap]) * len(order))
            pairs[-1] += np.maximum(order[starts], order[starts + gap])
    first, second = np.divmod(np.unique(np.concatenate(pairs)), len(signatures))
    colors, contrasts = signatures["color"].astype(np.int16), signatures["contrast"]
    is_copy = np.abs(colors[first] - colors[second]).max(1, initial=0) <= _MAX_COLOR_DIFFERENCE
    is_copy &= contrasts[first] <= _MAX_CONTRAST_RATIO * contrasts[second]
    is_copy &= contrasts[second] <= _MAX_CONTRAST_RATIO * contrasts[first]
    return np.stack([first[is_copy], second[is_copy]])


def _compute_scales(patterns: np.ndarray, squared_norms: np.ndarray) -> np.ndarray:
    sample = np.random.RandomState(0).permutation(len(patterns))[:_REFERENCE_COUNT]
    references, rank = -2 * patterns[sample].T, min(_REFERENCE_RANK, len(sample) // 2)
    scales = squared_norms.copy()
    for start in range(0, len(patterns), _CHUNK_SIZE):
        distances = patterns[start : start + _CHUNK_SIZE] @ references + squared_norms[None, sample]
        distances.partition(rank, axis=1)
        scales[start : start + _CHUNK_SIZE] += distances[:, rank]
    return np.maximum(scales, _MIN_SCALE)


def _find_look_alikes(components: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns an (N,) mask of the components that hold most of a class, as the images of a fixed camera do."""
    class_sizes = np.bincount(labels)
    keys, counts = np.unique(components.astype(np.int64) * len(class_sizes) + labels, return_counts=True)
    is_majority = (counts > _MAX_UNCHECKED_SIZE) & (2 * counts > class_sizes[keys % len(class_sizes)])
    return np.isin(components, keys[is_majority] // len(class_sizes))
