"""Pooling over windows that do not overlap, in any layout. On a CPU, the gradients of `lax.reduce_window` are slow."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The program has an operation for each element of a window.
_MAX_WINDOW_SIZE = 16


def is_tiling(
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> bool:
    """Returns whether these parameters of a `reduce_window` primitive give small, adjacent windows."""
    return (
        tuple(window_dimensions) == tuple(window_strides)
        and math.prod(window_dimensions) <= _MAX_WINDOW_SIZE
        and not np.any(padding)
        and {*base_dilation, *window_dilation} == {1}
    )


def sum_pool(operand: Array, window_shape: tuple[int, ...]) -> Array:
    """Returns the sum of each window. `window_shape` has a size for each axis, and a partial window is dropped."""
    return _reduce_windows(_crop(operand, window_shape), window_shape, False)


def max_pool(operand: Array, window_shape: tuple[int, ...]) -> Array:
    """Like `sum_pool`, for the maximum. The first of equal values gets the gradient, as in `lax.reduce_window`."""
    return _reduce_windows(_crop(operand, window_shape), window_shape, True)


def _crop(operand: Array, window_shape: tuple[int, ...]) -> Array:
    limits = [extent - extent % size for extent, size in zip(operand.shape, window_shape, strict=True)]
    return lax.slice(operand, (0,) * operand.ndim, limits)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _reduce_windows(operand: Array, window_shape: tuple[int, ...], is_max: bool) -> Array:
    return _reduce_windows_forward(operand, window_shape, is_max)[0]


def _reduce_windows_forward(operand: Array, window_shape: tuple[int, ...], is_max: bool) -> tuple[Array, Any]:
    """Saves each window's argmax, so that the backward pass does not need the input."""
    candidates = [lax.slice(operand, offsets, operand.shape, window_shape) for offsets in np.ndindex(window_shape)]
    if not is_max:
        return functools.reduce(jnp.add, candidates), None
    max_value, argmax = functools.reduce(jnp.maximum, candidates), jnp.int8(len(candidates) - 1)
    for index in reversed(range(len(candidates) - 1)):
        argmax = jnp.where(candidates[index] == max_value, jnp.int8(index), argmax)
    return max_value, jnp.broadcast_to(argmax, max_value.shape)


def _reduce_windows_backward(window_shape: tuple[int, ...], is_max: bool, argmax: Any, gradient: Array) -> tuple[Array]:
    """Splits each axis into the index of the window and the offset within it."""
    shape = [size for sizes in zip(gradient.shape, window_shape, strict=True) for size in sizes]
    gradient, argmax = lax.optimization_barrier((gradient, argmax))
    result = lax.broadcast_in_dim(gradient, shape, range(0, len(shape), 2))
    if is_max:
        window = np.arange(math.prod(window_shape), dtype=np.int8).reshape(window_shape)
        offsets = lax.broadcast_in_dim(window, shape, range(1, len(shape), 2))
        result = jnp.where(lax.broadcast_in_dim(argmax, shape, range(0, len(shape), 2)) == offsets, result, 0)
    return (lax.optimization_barrier(result).reshape(np.multiply(gradient.shape, window_shape)),)


_reduce_windows.defvjp(_reduce_windows_forward, _reduce_windows_backward)
