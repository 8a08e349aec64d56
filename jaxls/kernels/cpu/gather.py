"""Gathers and linear combinations of the pixels of (H, W, N, C) feature maps. A pixel is N·C contiguous values.

Pixel indices are static NumPy arrays, so that consecutive rearrangements compose into one gather at trace time.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxls.kernels.ties import find_first_tie

PADDING_INDEX = -1


def make_index_grid(height: int, width: int) -> np.ndarray:
    """Returns the (height, width) row-major indices of a feature map's pixels."""
    return np.arange(height * width).reshape(height, width)


def extract_windows_1d(indices: np.ndarray, size: int, stride: int, padding: int, count: int) -> np.ndarray:
    """Returns `count` sliding windows along the last axis of `indices`, as (..., count, size)."""
    padded = np.pad(
        indices, [(0, 0)] * (indices.ndim - 1) + [(padding, stride * count + size)], constant_values=PADDING_INDEX
    )
    return padded[..., stride * np.arange(count)[:, None] + np.arange(size)]


def extract_windows_2d(
    indices: np.ndarray, size: int, stride: int, padding: tuple[int, int], counts: tuple[int, int]
) -> np.ndarray:
    """Returns the square sliding windows of the (H, W) `indices`, as (size², *counts). `padding` is (top, left)."""
    row_windows = extract_windows_1d(indices, size, stride, padding[1], counts[1]).transpose(2, 1, 0)
    windows = extract_windows_1d(row_windows, size, stride, padding[0], counts[0])
    return windows.transpose(3, 0, 2, 1).reshape(-1, *counts)


def gather_pixels(feature_maps: Array, indices: np.ndarray) -> Array:
    """Returns the pixels of (..., N, C) `feature_maps` at `indices`, as (*indices.shape, N, C), with zero padding.

    A gather of whole pixels is as fast as a copy. JAX's gradient for it is a single-threaded scatter into a zeroed
    buffer; the custom gradient instead has one gather for each occurrence of the most frequent index.
    """
    pixels, sources = flatten_pixels(feature_maps), indices.ravel()
    if np.array_equal(sources, np.arange(len(pixels))):
        return pixels.reshape(*indices.shape, *feature_maps.shape[-2:])

    def backward(_: None, gradient: Array) -> tuple[Array]:
        terms = [gather_rows(gradient, destinations) for destinations in _invert_indices(sources, len(pixels))]
        return (sum_in_float32(terms, gradient.dtype),)

    # If XLA fuses the gather with the next reshape, it computes an index per element and takes four times as long.
    gather = jax.custom_vjp(lambda pixels: lax.optimization_barrier(gather_rows(pixels, sources)))
    gather.defvjp(lambda pixels: (gather(pixels), None), backward)
    return gather(pixels).reshape(*indices.shape, *feature_maps.shape[-2:])


def gather_max(feature_maps: Array, indices: np.ndarray) -> Array:
    """Returns `gather_pixels(feature_maps, indices).max(0)` without copies. The first tied value gets the gradient."""
    pixels, windows = flatten_pixels(feature_maps), indices.reshape(len(indices), -1)

    def gather_candidates(pixels: Array) -> list[Array]:
        return [gather_rows(pixels, sources).astype(jnp.float32) for sources in windows]

    def forward(pixels: Array) -> tuple[Array, Array]:
        """Saves each window's argmax, so that the backward pass does not need the input."""
        pixels = lax.optimization_barrier(pixels)
        max_value = functools.reduce(jnp.maximum, gather_candidates(pixels)).astype(pixels.dtype)
        pixels, max_value = lax.optimization_barrier((pixels, max_value))
        return max_value, lax.optimization_barrier(find_first_tie(gather_candidates(pixels), jnp.uint16))

    def backward(argmax: Array, gradient: Array) -> tuple[Array]:
        gradient, terms = lax.optimization_barrier(gradient), []
        for destinations in _invert_indices(windows.ravel(), len(pixels)):
            offset, window_index = np.divmod(destinations, windows.shape[1])  # `offset` is -1 for an unused pixel
            is_argmax = gather_rows(argmax, window_index) == offset.astype(np.uint16)[:, None]
            terms.append(jnp.where(is_argmax, gather_rows(gradient, window_index), 0))
        return (sum_in_float32(terms, gradient.dtype),)

    pool = jax.custom_vjp(lambda pixels: forward(pixels)[0])
    pool.defvjp(forward, backward)
    return pool(pixels).reshape(*indices.shape[1:], *feature_maps.shape[-2:])


def transform_pixels(
    matrix: np.ndarray, pixels: Array, indices: np.ndarray, dtype: DTypeLike
) -> tuple[Array, np.ndarray]:
    """Multiplies a small constant matrix with gathered pixels.

    Each output pixel, and each pixel of the gradient, is a weighted sum of a few gathers, computed in one pass.
    A matmul would repack its operand and convert its result, which takes longer than its arithmetic.

    Args:
        matrix: The (A, B) coefficients.
        pixels: The (pixels, N·C) input.
        indices: The (..., B, M) indices into `pixels`.
        dtype: The dtype of the output.

    Returns:
        The (output pixels, N·C) output, and the (..., A, M) indices into it.
    """
    term_indices = np.moveaxis(indices, -2, 0)[..., None, :]
    factors = np.where(term_indices == PADDING_INDEX, 0, np.expand_dims(matrix.T, (*range(1, indices.ndim - 1), -1)))
    weights = factors.reshape(len(term_indices), -1)
    sources = np.where(factors == 0, PADDING_INDEX, term_indices).reshape(weights.shape)

    def backward(_: None, gradient: Array) -> tuple[Array]:
        destinations = _invert_indices(sources.ravel(), len(pixels))
        transposed_weights = np.where(destinations == PADDING_INDEX, 0, weights.ravel()[destinations])
        return (_compute_weighted_sum(gradient, destinations % len(gradient), transposed_weights, pixels.dtype),)

    forward = jax.custom_vjp(lambda pixels: _compute_weighted_sum(pixels, sources, weights, dtype))
    forward.defvjp(lambda pixels: (forward(pixels), None), backward)
    return forward(pixels), np.arange(weights.shape[1]).reshape(factors.shape[1:])


def flatten_pixels(feature_maps: Array) -> Array:
    """Reshapes (..., N, C) to (pixels, N·C). An inner loop over a small C takes up to ten times as long per value."""
    return feature_maps.reshape(-1, math.prod(feature_maps.shape[-2:]))


def sum_in_float32(terms: list[Array], dtype: DTypeLike) -> Array:
    """Returns the sum of `terms` in `dtype`. It is computed in one pass, and not fused into its consumers."""
    total = functools.reduce(lax.add, (lax.convert_element_type(term, jnp.float32) for term in terms))
    return lax.optimization_barrier(total.astype(dtype))


def _compute_weighted_sum(pixels: Array, sources: np.ndarray, weights: np.ndarray, dtype: DTypeLike) -> Array:
    """Takes (terms, output pixels) `sources` and `weights`. Zero weights are sorted last, and all-zero rows dropped."""
    order = np.argsort(weights == 0, axis=0, kind="stable")[: np.count_nonzero(weights, axis=0).max()]
    sources, weights = (np.take_along_axis(table, order, 0) for table in (np.where(weights, sources, 0), weights))
    return _add_terms(
        pixels, list(sources.astype(np.int32)[..., None]), list(weights.astype(np.float32)[..., None]), dtype
    )


@functools.partial(jax.jit, static_argnums=3)  # so that layers of the same shape are traced once
def _add_terms(pixels: Array, sources: list[Array], weights: list[Array], dtype: DTypeLike) -> Array:
    pixels = lax.optimization_barrier(pixels)
    rows = (lax.convert_element_type(_take_rows(pixels, source), jnp.float32) for source in sources)
    return sum_in_float32(list(map(lax.mul, rows, weights, strict=True)), dtype)


def gather_rows(pixels: Array, sources: np.ndarray) -> Array:
    """Returns `pixels[sources]`, with zeros for `PADDING_INDEX`."""
    rows = _take_rows(pixels, np.maximum(sources, 0).astype(np.int32)[:, None])
    return jnp.where((sources == PADDING_INDEX)[:, None], 0, rows) if PADDING_INDEX in sources else rows


def _take_rows(pixels: Array, sources: Any) -> Array:
    """Returns `pixels[sources[:, 0]]`. Indexing takes several times as long to trace."""
    dimensions = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(pixels, sources, dimensions, (1, pixels.shape[1]), mode="promise_in_bounds")


def _invert_indices(sources: np.ndarray, pixel_count: int) -> np.ndarray:
    """Returns a table whose entry (i, j) is the position of the i-th occurrence of j in `sources`, or padding."""
    positions = np.argsort(sources, kind="stable")[np.count_nonzero(sources == PADDING_INDEX) :]
    sorted_sources = sources[positions]
    occurrences = np.arange(len(sorted_sources)) - np.searchsorted(sorted_sources, sorted_sources)
    destinations = np.full((occurrences.max() + 1, pixel_count), PADDING_INDEX)
    destinations[occurrences, sorted_sources] = positions
    return destinations
