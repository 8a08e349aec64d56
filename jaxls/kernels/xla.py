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


@jax.checkpoint
def compute_moments(feature_maps: Array) -> Array:
    """Implements `ConvBackend.compute_moments`."""
    values = feature_maps.astype(jnp.float32)
    return jnp.stack([values.mean((1, 2)), (values**2).mean((1, 2))])


def activate(feature_maps: Array, scale: Array, shift: Array, shortcut: Array | None, activation: Activation) -> Array:
    """Implements `ConvBackend.activate`."""
    shape = (len(feature_maps), feature_maps.shape[-1])
    scale, shift = (jnp.broadcast_to(values, shape)[:, None, None] for values in (scale, shift))
    return _activate(activation, (feature_maps, scale, shift, shortcut))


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate(activation: Activation, operands: Any) -> Array:
    return lax.optimization_barrier(activation(apply_affine(*operands)).astype(operands[0].dtype))


def _activate_backward(activation: Activation, operands: Any, gradient: Array) -> tuple[Any]:
    """Recomputes the activation's derivative in two passes: for `scale` and `shift`, and for the other operands."""

    def compute_grads(operands: Any, gradient: Array) -> Any:
        return jax.vjp(lambda *args: activation(apply_affine(*args)), *operands)[1](gradient.astype(jnp.float32))

    operands, gradient = lax.optimization_barrier((operands, gradient))
    _, scale_grad, shift_grad, _ = compute_grads(operands, gradient)
    operands, gradient, scale_grad, shift_grad = lax.optimization_barrier((operands, gradient, scale_grad, shift_grad))
    input_grad, _, _, shortcut_grad = compute_grads(operands, gradient)
    return ((input_grad, scale_grad, shift_grad, shortcut_grad),)


_activate.defvjp(lambda activation, operands: (_activate(activation, operands), operands), _activate_backward)
