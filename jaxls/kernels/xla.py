"""XLA's convolution of (N, H, W, C) inputs, with pooling and batch norm kernels that minimize GPU memory traffic.

`ConvBackend` documents the arguments. By default, XLA saves float32 residuals for the backward pass, and computes the
pooling gradient with a scatter.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxls.kernels.affine import Activation, apply_affine
from jaxls.kernels.ties import TIE_TOLERANCE, find_first_tie


def convolve(
    feature_maps: Array, kernel: Array, stride: int, padding: int, pool: bool = False, nominal_batch_size: int = 0
) -> Array:
    """Implements `ConvBackend.convolve`."""
    # The barrier keeps a loop from holding the kernel and its optimizer state in the convolution's own layout.
    kernel = lax.optimization_barrier(kernel.ravel()).reshape(kernel.shape)
    outputs = lax.conv_general_dilated(
        feature_maps,
        kernel.astype(feature_maps.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=feature_maps.shape[-1] // kernel.shape[2],
        # An accelerator would otherwise round float32 to at most ten mantissa bits.
        precision="highest" if feature_maps.dtype == jnp.float32 else None,
    )
    _, height, width, _ = outputs.shape
    return _max_pool(outputs[:, : height - height % 2, : width - width % 2], 2) if pool else outputs


def overlapping_pool(feature_maps: Array) -> Array:
    """Implements `ConvBackend.overlapping_pool`."""
    _, height, width, _ = feature_maps.shape
    padding = ((0, 0), (0, height % 2), (0, width % 2), (0, 0))
    return _max_pool(jnp.pad(feature_maps, padding, constant_values=-jnp.inf), 3)


def global_pool(feature_maps: Array) -> Array:
    """Returns the (N, C) maxima, breaking ties along W and then H like the CPU kernel. `max` splits the gradient."""
    max_value, is_selected = lax.stop_gradient(feature_maps), jnp.bool_(True)
    for axis in (2, 1):
        values, max_value = max_value, max_value.max(axis, keepdims=True)
        first_index = (values >= max_value - TIE_TOLERANCE).argmax(axis)
        is_selected &= jax.nn.one_hot(first_index, feature_maps.shape[axis], axis=axis, dtype=bool)
    selected = feature_maps.sum((1, 2), where=is_selected)
    return max_value[:, 0, 0] + (selected - lax.stop_gradient(selected))


def compute_moments(feature_maps: Array, group_count: int) -> tuple[Array, Array]:
    """Implements `ConvBackend.compute_moments`."""
    values = _split_groups(feature_maps, group_count)
    total, square_total = _sum_moments(values)
    count = values.shape[1] * values.shape[2]
    return total / count, square_total / count


def activate(feature_maps: Array, scale: Array, shift: Array, shortcut: Array | None, activation: Activation) -> Array:
    """Implements `ConvBackend.activate`."""
    values, shortcut = jax.tree.map(lambda maps: _split_groups(maps, len(scale)), (feature_maps, shortcut))
    scale, shift = scale[:, None, None], shift[:, None, None]
    return _activate(activation, (values, scale, shift, shortcut)).reshape(feature_maps.shape)


def _split_groups(feature_maps: Array, group_count: int) -> Array:
    """Returns (G, examples, pixels, C)."""
    return feature_maps.reshape(group_count, len(feature_maps) // group_count, -1, feature_maps.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _max_pool(feature_maps: Array, size: int) -> Array:
    """Max-pools at stride 2 over 2×2 windows, or over 3×3 windows with a padding of 1. H and W must be even."""
    return _max_pool_forward(feature_maps, size)[0]


def _max_pool_forward(feature_maps: Array, size: int) -> tuple[Array, Array]:
    """Saves each window's argmax, so that the backward pass does not need the input."""
    batch_size, height, width, channels = feature_maps.shape
    padding, strides = (size - 2, 0), (1, 2, 2, 1)
    padded = jnp.pad(feature_maps, ((0, 0), padding, padding, (0, 0)), constant_values=-jnp.inf)
    candidates = [
        lax.slice(padded, (0, row, column, 0), (batch_size, row + height - 1, column + width - 1, channels), strides)
        for row, column in itertools.product(range(size), repeat=2)
    ]
    return lax.optimization_barrier((functools.reduce(jnp.maximum, candidates), find_first_tie(candidates, jnp.int8)))


def _max_pool_backward(size: int, argmax: Array, gradient: Array) -> tuple[Array]:
    """Computes each 2×2 input block's gradient from the windows that overlap it, which avoids a scatter."""
    batch_size, height, width, channels = gradient.shape
    terms = []
    for row_offset, column_offset in itertools.product(range(size - 1), repeat=2):
        shift = ((0, 0, 0), (-row_offset, row_offset, 0), (-column_offset, column_offset, 0), (0, 0, 0))
        window_argmax, window_gradient = (
            lax.pad(values, np.zeros((), values.dtype), shift)[:, :, None, :, None] for values in (argmax, gradient)
        )
        # The coordinates of the block's pixels within that window. Negative coordinates are outside it.
        rows, columns = (
            jnp.arange(2, dtype=jnp.int8) + size - 2 - 2 * offset for offset in (row_offset, column_offset)
        )
        rows, columns = rows.reshape(1, 1, 2, 1, 1, 1), columns.reshape(1, 1, 1, 1, 2, 1)
        is_argmax = (rows >= 0) & (columns >= 0) & (window_argmax == size * rows + columns)
        terms.append(jnp.where(is_argmax, window_gradient, 0))
    return (functools.reduce(jnp.add, terms).reshape(batch_size, 2 * height, 2 * width, channels),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


def _sum_pair(pair: tuple[Array, Array], axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Sums two float32 arrays of one shape in one kernel."""
    return lax.reduce(pair, (np.float32(0),) * 2, lambda *pairs: jax.tree.map(lax.add, *pairs), axes)


@jax.custom_vjp
def _sum_moments(values: Array) -> tuple[Array, Array]:
    values = values.astype(jnp.float32)
    return _sum_pair((values, values**2), (1, 2))


_sum_moments.defvjp(
    lambda values: (_sum_moments(values), values),
    lambda values, grads: ((grads[0][:, None, None] + 2 * grads[1][:, None, None] * values).astype(values.dtype),),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate(activation: Activation, operands: Any) -> Array:
    return lax.optimization_barrier(activation(apply_affine(*operands)).astype(operands[0].dtype))


def _activate_backward(activation: Activation, operands: Any, gradient: Array) -> tuple[Any]:
    """Recomputes the activation's derivative in two passes: for `scale` and `shift`, and for the other operands."""

    def compute_affine_grad(operands: Any, gradient: Array) -> Array:
        return jax.vjp(activation, apply_affine(*operands))[1](gradient.astype(jnp.float32))[0]

    operands, gradient = lax.optimization_barrier((operands, gradient))
    affine_grad = compute_affine_grad(operands, gradient)
    # One sum over a whole group has too few outputs to occupy a GPU, so XLA would store `affine_grad` in float32.
    example_sums = _sum_pair((affine_grad * operands[0], affine_grad), (2,))
    scale_grad, shift_grad = (sums[:, None, None] for sums in _sum_pair(example_sums, (1,)))
    operands, gradient, scale_grad, shift_grad = lax.optimization_barrier((operands, gradient, scale_grad, shift_grad))
    (values, scale, _, shortcut), affine_grad = operands, compute_affine_grad(operands, gradient)
    shortcut_grad = None if shortcut is None else affine_grad.astype(shortcut.dtype)
    return (((affine_grad * scale).astype(values.dtype), scale_grad, shift_grad, shortcut_grad),)


_activate.defvjp(lambda activation, operands: (_activate(activation, operands), operands), _activate_backward)
