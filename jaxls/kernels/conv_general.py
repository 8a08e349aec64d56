"""`lax.conv_general_dilated`, with the CPU kernels where they apply. It needs only JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxls.kernels.cpu import convolution

type _Padding = Sequence[tuple[int, int]]

# Grouped convolutions with narrower groups, except depthwise ones, are left to XLA.
_MIN_GROUP_CHANNELS = 8
# With larger kernels, gathering patches for a matmul takes twice as long as XLA's convolution.
_MAX_IM2COL_SIZE = 3
# A stem's patches may take this many times the memory of its output.
_MAX_PATCH_TO_OUTPUT_RATIO = 8


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | _Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Has the arguments and the result of `lax.conv_general_dilated`, and is faster on a CPU.

    The fast path takes 2D convolutions in float32 or bfloat16 with equal strides, no dilation and the default
    `precision`, whose kernel is square and at most 3×3, or 5×5 at stride 1, or depthwise, or a typical stem's. It
    supports reverse-mode differentiation only. All other calls go to `lax`, as do those on other platforms or on
    explicit mesh axes.
    """
    convolve_with_lax = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    output = jax.eval_shape(convolve_with_lax, lhs, rhs)  # validates the arguments
    types = [jax.typeof(operand) for operand in (lhs, rhs)]
    if (
        jax.default_backend() != "cpu"
        or output.ndim != 4
        or not all(isinstance(size, int) and size for size in (*lhs.shape, *rhs.shape, *output.shape))
        or {output.dtype.name, *(each.dtype.name for each in types)} not in ({"float32"}, {"bfloat16"})
        or {*(lhs_dilation or ()), *(rhs_dilation or ()), batch_group_count} != {1}
        or (precision, out_sharding) != (None, None)
        or any(each.sharding.mesh.explicit_axes for each in types)
    ):
        return convolve_with_lax(lhs, rhs)
    lhs_spec, rhs_spec, out_spec = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    images = jnp.transpose(lhs, (lhs_spec[0], *lhs_spec[2:], lhs_spec[1]))
    kernel = jnp.transpose(rhs, (*rhs_spec[2:], rhs_spec[1], rhs_spec[0]))
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], window_strides, padding)
    is_depthwise = 1 < feature_group_count == images.shape[-1] == kernel.shape[-1]
    is_winograd = convolution.suits_winograd(len(kernel), window_strides[0], kernel.shape[2])
    is_stem = convolution.is_large_stem(len(kernel), images.shape[-1])
    is_stem &= kernel.size <= _MAX_PATCH_TO_OUTPUT_RATIO * kernel.shape[-1] ** 2
    if (
        kernel.shape[0] != kernel.shape[1]
        or not (is_depthwise or is_winograd or is_stem or len(kernel) <= _MAX_IM2COL_SIZE)
        or window_strides[0] != window_strides[1]
        or min(map(min, padding)) < 0
        or (feature_group_count > 1 and not is_depthwise and kernel.shape[2] < _MIN_GROUP_CHANNELS)
    ):
        return convolve_with_lax(lhs, rhs)
    operands = _match_varying_axes(jnp.moveaxis(images, 0, 2), kernel)
    outputs = convolution.convolve(*operands, window_strides[0], tuple((low, high) for low, high in padding))
    return jnp.moveaxis(outputs, (2, 3, 0, 1), tuple(out_spec))


def _match_varying_axes(*operands: Array) -> list[Array]:
    """Under `shard_map`, a custom gradient must vary along the same mesh axes as its operand."""
    axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    return [
        lax.pcast(operand, tuple(frozenset().union(*axes) - own_axes), to="varying")
        for operand, own_axes in zip(operands, axes, strict=True)
    ]
