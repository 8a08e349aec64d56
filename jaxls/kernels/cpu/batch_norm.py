"""Batch norm kernels for (H, W, N, C) feature maps that materialize no array in a wider dtype than the input's.

By default, XLA stores a float32 copy of each feature map for the reductions and for the backward pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxls.kernels.affine import Activation, apply_affine
from jaxls.kernels.cpu.gather import flatten_pixels


def compute_moments(feature_maps: Array, group_count: int) -> tuple[Array, ...]:
    """Implements `ConvBackend.compute_moments`."""
    pixels = flatten_pixels(feature_maps)
    moments = _sum_moments(pixels).reshape(2, group_count, -1, feature_maps.shape[-1]) / len(pixels)
    return tuple(moments.mean(2))


def activate(feature_maps: Array, scale: Array, shift: Array, shortcut: Array | None, activation: Activation) -> Array:
    """Implements `ConvBackend.activate`."""
    scale, shift = (rows.repeat(feature_maps.shape[2] // len(rows), 0).reshape(1, -1) for rows in (scale, shift))
    operands = (flatten_pixels(feature_maps), scale, shift, None if shortcut is None else flatten_pixels(shortcut))
    return _activate(activation, operands).reshape(feature_maps.shape)


def _sum_values_and_products(left: Array, *right: Array) -> tuple[Array, Array]:
    """Returns the column sums of `left` and of `left * right`. `right` defaults to `left`."""
    # XLA fuses a conversion from bfloat16 into a reduction only if the reduction is its sole consumer.
    values, *factors = (copy.astype(jnp.float32) for copy in lax.optimization_barrier((left, left, *right)))
    return values.sum(0, keepdims=True), (factors[0] * factors[-1]).sum(0, keepdims=True)


@jax.custom_vjp
def _sum_moments(pixels: Array) -> Array:
    return jnp.stack(_sum_values_and_products(pixels))


def _sum_moments_backward(pixels: Array, gradient: Array) -> tuple[Array]:
    constant_term, linear_term = lax.optimization_barrier((gradient[0], 2 * gradient[1]))
    return ((constant_term + linear_term * pixels.astype(jnp.float32)).astype(pixels.dtype),)


_sum_moments.defvjp(lambda pixels: (_sum_moments(pixels), pixels), _sum_moments_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate(activation: Activation, operands: Any) -> Array:
    operands = lax.optimization_barrier(operands)
    return lax.optimization_barrier(activation(apply_affine(*operands)).astype(operands[0].dtype))


def _activate_backward(activation: Activation, operands: Any, gradient: Array) -> tuple[Any]:
    """Recomputes the activation's input, which is faster than storing it."""
    operands, _ = lax.optimization_barrier((operands, gradient))
    pixels, scale, _, shortcut = operands
    (affine_grad,) = jax.vjp(activation, apply_affine(*operands))[1](gradient.astype(jnp.float32))
    affine_grad = lax.optimization_barrier(affine_grad.astype(pixels.dtype))
    shift_grad, scale_grad = _sum_values_and_products(affine_grad, pixels)
    pixels_grad = (affine_grad.astype(jnp.float32) * scale).astype(pixels.dtype)
    return ((pixels_grad, scale_grad, shift_grad, None if shortcut is None else affine_grad),)


_activate.defvjp(lambda activation, operands: (_activate(activation, operands), operands), _activate_backward)
