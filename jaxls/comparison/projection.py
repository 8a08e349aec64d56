"""Projects the features of a few classes onto a plane, after Müller et al. (2019)."""

from collections.abc import Sequence

import numpy as np

_MAX_POINTS_PER_CLASS = 100
_SUBSPACE_ITERATIONS = 30


def project_features(features: np.ndarray, labels: np.ndarray, class_indices: Sequence[int]) -> list[np.ndarray]:
    """Projects the examples of some classes onto their first two principal components.

    Args:
        features: The (N, D) activations of the penultimate layer.
        labels: The (N,) class indices.
        class_indices: The classes to project.

    Returns:
        For each of those classes, the (M, 2) coordinates in [-1, 1] of its first M <= 100 examples.
    """
    example_indices = [np.flatnonzero(labels == label)[:_MAX_POINTS_PER_CLASS] for label in class_indices]
    groups = np.repeat(range(len(class_indices)), [len(indices) for indices in example_indices])
    selected = np.nan_to_num(features[np.concatenate(example_indices)].astype(np.float64))
    points = _compute_principal_components(selected - selected.mean(0))
    # An orthogonal Procrustes alignment, so that each class lies in the same direction for every method.
    angles = 2 * np.pi * groups / len(class_indices)
    u, _, vt = np.linalg.svd(points.T @ np.column_stack([np.sin(angles), np.cos(angles)]))
    points = points @ u @ vt
    points -= (points.min(0) + points.max(0)) / 2
    points /= np.abs(points).max() or 1
    return [points[groups == group] for group in range(len(class_indices))]


def _compute_principal_components(centered: np.ndarray) -> np.ndarray:
    """Returns (N, 2) scores by subspace iteration, because a multithreaded SVD stalls for seconds on a busy CPU."""
    points = np.random.default_rng(0).normal(size=(len(centered), 2))
    for _ in range(_SUBSPACE_ITERATIONS):
        basis, _ = np.linalg.qr(np.einsum("nd,nk->dk", centered, points))
        points = np.einsum("nd,dk->nk", centered, basis)
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))
