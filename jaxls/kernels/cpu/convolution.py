"""Convolution and pooling of (H, W, N, C) feature maps, with the fastest CPU algorithm for each layer shape."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxls.kernels.cpu import depthwise, onednn, winograd
from jaxls.kernels.cpu.gather import extract_windows_2d, flatten_pixels, gather_max, gather_pixels, make_index_grid
from jaxls.kernels.cpu.matmul import count_blocks, multiply_blocks

# With fewer input channels, one im2col matmul is faster than both Winograd and oneDNN on patches.
_MIN_CHANNELS = 8
# Up to this product of input and output channels, oneDNN's direct convolution is at least as fast as Winograd.
_MAX_DIRECT_CHANNEL_PRODUCT = 32 * 64


# Under `jit`, layers of the same shape are traced and differentiated once.
@functools.partial(jax.jit, static_argnames=("stride", "padding", "pool", "nominal_batch_size", "use_onednn"))
def convolve(
    feature_maps: Array,
    kernel: Array,
    stride: int,
    padding: int | tuple[tuple[int, int], ...],
    pool: bool = False,
    nominal_batch_size: int = 128,
    use_onednn: bool = False,
) -> Array:
    """Implements `ConvBackend.convolve`. `padding` may also be ((top, bottom), (left, right)).

    With `use_onednn`, layers with few channels run in oneDNN.
    """
    size, _, in_channels, out_channels = kernel.shape
    group_count = feature_maps.shape[-1] // in_channels
    is_depthwise = 1 < group_count == out_channels and in_channels == 1
    if group_count > 1 and not is_depthwise:
        convolve_group = functools.partial(
            convolve, stride=stride, padding=padding, pool=pool, nominal_batch_size=nominal_batch_size
        )
        operands = (operand.reshape(*operand.shape[:3], group_count, -1) for operand in (feature_maps, kernel))
        outputs = jax.vmap(convolve_group, 3, 3)(*operands)
        return outputs.reshape(*outputs.shape[:3], out_channels)
    (top, bottom), (left, right) = [(padding, padding)] * 2 if isinstance(padding, int) else padding
    height = (top + feature_maps.shape[0] + bottom - size) // stride + 1
    width = (left + feature_maps.shape[1] + right - size) // stride + 1
    feature_maps, indices = _prevent_fusion(feature_maps), make_index_grid(height, width)
    extract_windows = functools.partial(
        extract_windows_2d, make_index_grid(*feature_maps.shape[:2]), size, stride, (top, left), (height, width)
    )
    is_direct = (
        use_onednn
        and in_channels * out_channels <= _MAX_DIRECT_CHANNEL_PRODUCT
        and (stride == 1 or in_channels >= _MIN_CHANNELS)
    )
    if is_depthwise:
        pixels = depthwise.convolve(feature_maps, kernel, extract_windows())
    elif is_direct and stride == 1 and isinstance(padding, int):
        pixels = onednn.convolve(feature_maps, kernel.astype(feature_maps.dtype), padding)
    elif not is_direct and suits_winograd(size, stride, in_channels):
        pixels, indices = winograd.convolve(
            feature_maps, kernel, stride, (top, left), (height, width), nominal_batch_size
        )
    elif is_large_stem(size, in_channels):
        padded = jnp.pad(feature_maps, ((top, bottom), (left, right), (0, 0), (0, 0)))
        pixels = _multiply_patches(_slice_patches(padded, size, stride, indices), kernel.astype(padded.dtype))
    else:
        patches = gather_pixels(feature_maps, extract_windows().reshape(size**2, -1))
        flat_kernel = kernel.astype(feature_maps.dtype).reshape(-1, 1, in_channels, out_channels)
        if is_direct:
            pixels = onednn.convolve(patches, flat_kernel, 0)
        else:
            pixels = _multiply_patches(jnp.moveaxis(patches, 0, -2), flat_kernel)
    if pool:
        pool_windows = extract_windows_2d(indices, 2, 2, (0, 0), (height // 2, width // 2))
        return _prevent_fusion(gather_max(pixels, pool_windows))
    return _prevent_fusion(gather_pixels(pixels, indices))


def suits_winograd(size: int, stride: int, in_channels: int) -> bool:
    """Returns whether a `size` × `size` convolution uses Winograd's algorithm."""
    return (size, stride) in ((3, 1), (3, 2), (5, 1)) and in_channels >= _MIN_CHANNELS


def is_large_stem(size: int, in_channels: int) -> bool:
    """Returns whether the patches of a `size` × `size` kernel are copied by rows, because pixels are too small."""
    return size > 3 and in_channels < _MIN_CHANNELS


def overlapping_pool(feature_maps: Array) -> Array:
    """Implements `ConvBackend.overlapping_pool`."""
    height, width = feature_maps.shape[:2]
    windows = extract_windows_2d(make_index_grid(height, width), 3, 2, (1, 1), ((height + 1) // 2, (width + 1) // 2))
    return gather_max(feature_maps, windows)


def global_pool(feature_maps: Array) -> Array:
    """Implements `ConvBackend.global_pool`.

    It reduces W and then H, because program size grows with the window. `argmax` takes ten times as long on a CPU.
    """
    row_maxima = gather_max(feature_maps, make_index_grid(*feature_maps.shape[:2]).T)
    return gather_max(row_maxima, np.arange(len(row_maxima)))


def _slice_patches(feature_maps: Array, size: int, stride: int, output_indices: np.ndarray) -> Array:
    """Returns the (pixels, N, size, size·C) patches of the padded `feature_maps`, for the (H', W') output."""
    height, _, batch_size, channels = feature_maps.shape
    images = lax.optimization_barrier(jnp.moveaxis(feature_maps, 2, 0).reshape(batch_size, height, -1))
    starts = np.indices(output_indices.shape, np.int32).reshape(2, -1).T * np.array([stride, stride * channels], "i4")
    dimensions = lax.GatherDimensionNumbers(offset_dims=(1, 2, 3), collapsed_slice_dims=(), start_index_map=(1, 2))
    patches = lax.gather(images, starts, dimensions, (batch_size, size, size * channels), mode="promise_in_bounds")
    return lax.optimization_barrier(patches)


def _multiply_patches(patches: Array, kernel: Array) -> Array:
    """Returns the (pixels, N, F) product of (pixels, N, ...) `patches` and a (..., F) `kernel`."""
    pixel_count, batch_size = patches.shape[:2]
    weights = kernel.reshape(-1, kernel.shape[-1])
    rows = patches.reshape(count_blocks(pixel_count, batch_size, *weights.shape), -1, len(weights))
    return multiply_blocks(rows, weights).reshape(pixel_count, batch_size, -1)


def _prevent_fusion(feature_maps: Array) -> Array:
    """Stops XLA from fusing batch norm and activations into the gathers, which would recompute them per window."""
    return lax.optimization_barrier(flatten_pixels(feature_maps)).reshape(feature_maps.shape)
