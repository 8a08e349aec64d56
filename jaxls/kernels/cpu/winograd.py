"""3×3 and 5×5 convolutions by Winograd's minimal filtering (Lavin and Gray 2016): a matmul between transforms.

With a 3×3 kernel, an m×m tile of the output needs (m + 2)² multiplications for each pair of channels instead of 9·m²,
or (2·m + 1)² at stride 2. Each transform makes two passes over memory, one along H and one along W.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import polynomial

from jaxls.kernels.cpu.gather import extract_windows_1d, flatten_pixels, make_index_grid, transform_pixels
from jaxls.kernels.cpu.matmul import count_blocks, multiply_blocks

# The finite interpolation points, keyed by their count and chosen for low rounding error. The last point is infinity.
_INTERPOLATION_POINTS = {
    1: (0,),
    2: (1, -1),
    3: (0, 1, -1),
    4: (1 / 2, -1 / 2, 5 / 4, -5 / 4),
    5: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
    6: (1 / 3, -1 / 3, 7 / 8, -7 / 8, 7 / 4, -7 / 4),
    7: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
    8: (1 / 4, -1 / 4, 2 / 3, -2 / 3, 5 / 4, -5 / 4, 9 / 4, -9 / 4),
}
# Rounding error grows with the tile size, so bfloat16 has a lower limit.
_MAX_TILE_SIZE, _MAX_BFLOAT16_TILE_SIZE = 7, 4
# Transforming a value, and writing and reading it, takes about as long as this many multiply-adds.
_TRANSFORM_COST = 60


class _Transforms(NamedTuple):
    """The one-dimensional transform matrices."""

    input: np.ndarray  # (points, points)
    filter: np.ndarray  # (points, taps)
    output: np.ndarray  # (tile_size, points)


def convolve(
    feature_maps: Array,
    kernel: Array,
    stride: int,
    padding: tuple[int, int],
    output_size: tuple[int, int],
    nominal_batch_size: int,
) -> tuple[Array, np.ndarray]:
    """Convolves (H, W, N, C) `feature_maps` with an HWIO `kernel`. `padding` is (top, left).

    A 3×3 kernel takes a `stride` of 1 or 2, and a 5×5 kernel takes 1.

    Returns:
        The (pixels, N, F) output in tile order, and the (H', W') indices into it for `gather_pixels`.
    """
    batch_size, in_channels, out_channels = *feature_maps.shape[2:], kernel.shape[-1]
    (height, width), (top, left), tap_count = output_size, padding, len(kernel)
    tile_size = _select_tile_size(output_size, nominal_batch_size, kernel.shape, stride, feature_maps.dtype)
    row_count, column_count = math.ceil(height / tile_size), math.ceil(width / tile_size)
    transforms = _make_transforms(tile_size, stride, tap_count)
    point_count = len(transforms.input)
    block_count = count_blocks(row_count * column_count, batch_size, in_channels, out_channels)
    transform = functools.partial(transform_pixels, dtype=feature_maps.dtype)
    extract_tiles = functools.partial(extract_windows_1d, size=point_count, stride=stride * tile_size)

    # The trailing comments give each result's axis order; i and j index the interpolation points along H and W.
    indices = extract_tiles(make_index_grid(*feature_maps.shape[:2]).T, padding=top, count=row_count).swapaxes(0, 1)
    inputs, indices = transform(transforms.input, flatten_pixels(feature_maps), indices[..., None])  # rows, W, i
    indices = extract_tiles(indices[..., 0].swapaxes(1, 2), padding=left, count=column_count).swapaxes(1, 2)
    indices = indices.reshape(block_count, -1, point_count, point_count)
    inputs, indices = transform(transforms.input, inputs, np.moveaxis(indices, 1, -1))  # blocks, i, j, tiles

    tap_indices = make_index_grid(tap_count, tap_count)
    filters, filter_indices = transform(transforms.filter, flatten_pixels(kernel), tap_indices)  # i, taps
    filters, _ = transform(transforms.filter, filters, filter_indices[..., None])  # i, j
    inputs = inputs.reshape(block_count, point_count**2, -1, in_channels)
    products = multiply_blocks(inputs, filters.reshape(-1, in_channels, out_channels))

    products, indices = products.reshape(indices.size, -1), indices.swapaxes(2, 3)
    outputs, indices = transform(transforms.output, products, indices[..., None])  # blocks, i, tiles, tile_size
    indices = indices.swapaxes(1, 2).reshape(row_count, column_count, point_count, tile_size)
    indices = indices.swapaxes(1, 2).reshape(row_count, point_count, -1)
    outputs, indices = transform(transforms.output, outputs, indices[..., :width])  # rows, tile_size, W
    return outputs.reshape(-1, batch_size, out_channels), indices.reshape(-1, width)[:height]


def _select_tile_size(
    output_size: tuple[int, int], batch_size: int, kernel_shape: tuple[int, ...], stride: int, dtype: np.dtype
) -> int:
    """Minimizes the cost: larger tiles need fewer multiplications, but larger filters and more padding."""
    (height, width), (tap_count, _, in_channels, out_channels) = output_size, kernel_shape

    def estimate_cost(tile_size: int) -> int:
        tile_count = math.ceil(height / tile_size) * math.ceil(width / tile_size) * batch_size
        transformed_count = tile_count * (in_channels + out_channels) + in_channels * out_channels
        cost_per_point = tile_count * in_channels * out_channels + _TRANSFORM_COST * transformed_count
        return len(_make_transforms(tile_size, stride, tap_count).input) ** 2 * cost_per_point

    max_tile_size = _MAX_BFLOAT16_TILE_SIZE if dtype == jnp.bfloat16 else _MAX_TILE_SIZE
    max_tile_size -= tap_count - 3  # for the same number of interpolation points
    return min(range(1, 1 + max_tile_size), key=estimate_cost)


@functools.cache
def _make_transforms(tile_size: int, stride: int, tap_count: int) -> _Transforms:
    if stride == 1:
        return _make_toom_cook_transforms(tile_size, tap_count)
    # The outer taps multiply only the even pixels of a window, and the middle tap only the odd ones.
    point_count = 2 * tile_size + 1
    inputs, filters = np.zeros((point_count, point_count)), np.zeros((point_count, 3))
    outputs = np.zeros((tile_size, point_count))
    inputs[::2, ::2], filters[::2, ::2], outputs[:, ::2] = _make_toom_cook_transforms(tile_size, tap_count=2)
    inputs[1::2, 1::2], filters[1::2, 1], outputs[:, 1::2] = np.eye(tile_size), 1, np.eye(tile_size)
    return _Transforms(inputs, filters, outputs)


def _make_toom_cook_transforms(tile_size: int, tap_count: int) -> _Transforms:
    points = np.array(_INTERPOLATION_POINTS[tile_size + tap_count - 2], np.float64)

    def make_vandermonde(coefficient_count: int) -> np.ndarray:
        return np.vstack([np.vander(points, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])

    basis_roots = [np.delete(points, index) for index in range(len(points))]
    basis = [np.append(polynomial.polyfromroots(roots), 0) for roots in basis_roots]
    denominators = [np.prod(point - roots) for point, roots in zip(points, basis_roots, strict=True)]
    return _Transforms(
        np.vstack([*basis, polynomial.polyfromroots(points)]).round(12),  # so that zeros are exact, and skipped
        make_vandermonde(tap_count) / np.append(denominators, 1)[:, None],
        make_vandermonde(tile_size).T,
    )
