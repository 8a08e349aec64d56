"""A reference implementation of `ConvBackend` from standard Flax and lax operations, with no custom gradients."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxls.kernels.affine import Activation
from jaxls.kernels.backend import ConvBackend


def _convolve(
    feature_maps: Array, kernel: Array, stride: int, padding: int, pool: bool = False, nominal_batch_size: int = 0
) -> Array:
    feature_maps = lax.conv_general_dilated(
        feature_maps,
        kernel.astype(feature_maps.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=feature_maps.shape[-1] // kernel.shape[2],
    )
    return nnx.max_pool(feature_maps, (2, 2), (2, 2)) if pool else feature_maps


def _compute_moments(feature_maps: Array, group_count: int) -> tuple[Array, Array]:
    values = feature_maps.astype(jnp.float32).reshape(group_count, -1, feature_maps.shape[-1])
    return values.mean(1), (values**2).mean(1)


def _activate(feature_maps: Array, scale: Array, shift: Array, shortcut: Array | None, activation: Activation) -> Array:
    scale, shift = (rows.repeat(len(feature_maps) // len(rows), 0)[:, None, None] for rows in (scale, shift))
    values = feature_maps.astype(jnp.float32) * scale + shift
    return activation(values if shortcut is None else values + shortcut.astype(jnp.float32)).astype(feature_maps.dtype)


def _max_pool_3x3(feature_maps: Array) -> Array:
    return nnx.max_pool(feature_maps, (3, 3), (2, 2), ((1, 1), (1, 1)))


def _max_pool_globally(feature_maps: Array) -> Array:
    return nnx.max_pool(feature_maps, feature_maps.shape[1:3])[:, 0, 0]


REFERENCE_BACKEND = ConvBackend(0, _convolve, _max_pool_3x3, _max_pool_globally, _compute_moments, _activate)
