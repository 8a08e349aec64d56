"""Resizes position embeddings as PyTorch's bicubic interpolation does. `jax.image.resize` has only one of its modes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def resize_grid(embeddings: ArrayLike, rows: int, columns: int, *, antialias: bool) -> Array:
    """Returns the (rows · columns, D) interpolation of (G², D) `embeddings`, which lie on a square grid."""
    embeddings = jnp.asarray(embeddings)
    size = math.isqrt(len(embeddings))
    if (rows, columns) == (size, size):
        return embeddings
    row_weights, column_weights = (_make_weights(size, new_size, antialias) for new_size in (rows, columns))
    resized = jnp.matmul(row_weights, embeddings.reshape(size, -1), precision="highest").reshape(rows, size, -1)
    resized = jnp.matmul(column_weights, resized.swapaxes(0, 1).reshape(size, -1), precision="highest")
    return resized.reshape(columns, rows, -1).swapaxes(0, 1).reshape(rows * columns, -1)


def _make_weights(size: int, new_size: int, antialias: bool) -> np.ndarray:
    """Returns the (new_size, size) interpolation matrix."""
    centers = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    if antialias:  # the kernel widens when downsampling, and is renormalized at the edges
        weights = _evaluate_cubic_kernel((np.arange(size) - centers) / max(size / new_size, 1), -0.5)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    indices = np.arange(-2, size + 2)  # edge values are repeated
    return (_evaluate_cubic_kernel(indices - centers, -0.75) @ np.eye(size)[indices.clip(0, size - 1)]).astype(
        np.float32
    )


def _evaluate_cubic_kernel(offsets: np.ndarray, derivative: float) -> np.ndarray:
    """Keys's 1981 kernel, with the given `derivative` at an offset of 1."""
    distances = np.minimum(np.abs(offsets), 2)
    inner = ((derivative + 2) * distances - (derivative + 3)) * distances**2 + 1
    return np.where(distances <= 1, inner, derivative * (distances - 1) * (distances - 2) ** 2)
