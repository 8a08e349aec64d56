"""Depthwise convolution of (H, W, N, C) feature maps, as sums of gathered pixels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxls.kernels.cpu.gather import PADDING_INDEX, flatten_pixels, gather_rows, sum_in_float32


def convolve(feature_maps: Array, kernel: Array, windows: np.ndarray) -> Array:
    """Returns (H', W', N, C), for a (size, size, 1, C) `kernel` and the (size², H', W') pixel indices `windows`."""
    pixels, sources = flatten_pixels(feature_maps), windows.reshape(len(windows), -1)
    weights = jnp.tile(kernel.reshape(len(sources), -1), (1, feature_maps.shape[2])).astype(jnp.float32)

    def backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
        pixels, weights = residuals
        destinations = np.full((len(sources), len(pixels) + 1), PADDING_INDEX)  # padding writes the last column
        np.put_along_axis(destinations, sources, np.arange(sources.shape[1]), 1)
        return _add_taps(gradient, weights, destinations[:, :-1]), _correlate_taps(pixels, gradient, sources)

    forward = jax.custom_vjp(lambda pixels, weights: _add_taps(pixels, weights, sources))
    forward.defvjp(lambda *operands: (forward(*operands), operands), backward)
    return forward(pixels, weights).reshape(*windows.shape[1:], *feature_maps.shape[2:])


def _add_taps(pixels: Array, weights: Array, sources: np.ndarray) -> Array:
    """Returns the sum over the taps of `pixels[sources[tap]] * weights[tap]`."""
    pixels, weights = lax.optimization_barrier((pixels, weights))
    terms = [gather_rows(pixels, row).astype(jnp.float32) * weights[tap, None] for tap, row in enumerate(sources)]
    return sum_in_float32(terms, pixels.dtype)


def _correlate_taps(pixels: Array, gradient: Array, sources: np.ndarray) -> Array:
    """Returns (taps, N·C): for each tap, the sum over the output pixels of `pixels[sources[tap]] * gradient`.

    A reduction would store its gathered operand for each tap. So one elementwise pass first adds the products in
    groups, which leaves about one feature map to reduce.
    """
    tap_count, output_count = sources.shape
    group_count = math.ceil(output_count / tap_count)
    padded = np.pad(sources, ((0, 0), (0, group_count * tap_count - output_count)), constant_values=PADDING_INDEX)
    pixels, gradient = lax.optimization_barrier((pixels, gradient))
    terms = []
    for outputs in np.arange(group_count * tap_count).reshape(group_count, tap_count).T:
        factors = gather_rows(gradient, np.minimum(outputs, output_count - 1).repeat(tap_count))
        terms.append(gather_rows(pixels, padded[:, outputs].T.ravel()).astype(jnp.float32) * factors.astype(np.float32))
    return sum_in_float32(terms, jnp.float32).reshape(group_count, -1).sum(0).reshape(tap_count, -1)
