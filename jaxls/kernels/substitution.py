"""Evaluates a function's jaxpr with convolutions and pools that are faster on a CPU.

The function is traced after its `vmap`, which has merged the examples of each convolution into one batch. The output of
a channels-last convolution stays in the layout of the CPU kernels, through elementwise operations, pools and spatial
sums, until an operation requires its own layout.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxls.kernels.conv_general import conv_general_dilated
from jaxls.kernels.cpu import tile_pooling
from jaxls.kernels.cpu.feature_maps import FeatureMaps, to_array

_ELEMENTWISE_PRIMITIVES = frozenset({
    "abs", "add", "convert_element_type", "div", "eq", "erf", "erfc", "exp", "expm1", "ge", "gt", "integer_pow", "le",
    "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "rsqrt", "select_n", "sqrt", "square", "sub",
    "tanh",
})  # fmt: skip
_CHANNELS_LAST_SPEC = (0, 3, 1, 2)


def substitute_cpu_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with the results of `function`, up to rounding. Both take and return pytrees of arrays."""

    def call(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = _evaluate_jaxpr(jaxpr, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(to_array, outputs))

    return call


def _evaluate_jaxpr(jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *arguments), strict=True))

    def read_value(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            outputs = _evaluate_equation(equation, list(map(read_value, equation.invars)))
        values |= zip(equation.outvars, outputs, strict=True)
    return list(map(read_value, jaxpr.outvars))


def _evaluate_equation(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Loops, conditionals and functions with custom derivatives keep XLA's kernels."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return _evaluate_jaxpr(params["jaxpr"], operands)
    if name == "conv_general_dilated":  # XLA cancels these transposes against those in `conv_general_dilated`
        output = conv_general_dilated(*map(to_array, operands), **params)
        is_channels_last = params["dimension_numbers"].out_spec == _CHANNELS_LAST_SPEC and output.size
        return [FeatureMaps.from_array(output) if is_channels_last else output]
    maps = next((operand for operand in operands if isinstance(operand, FeatureMaps)), None)
    if maps and len(equation.outvars) == 1 and (result := _evaluate_in_layout(equation, operands, maps)) is not None:
        return [result]
    operands = list(map(to_array, operands))
    if pool := _select_pool(equation):
        return [pool(operands[0], params["window_dimensions"])]
    return _bind(equation, operands)


def _evaluate_in_layout(equation: JaxprEqn, operands: list[Any], maps: FeatureMaps) -> FeatureMaps | Array | None:
    """Returns `None` unless `equation` can be computed in the layout of `maps`, which is one of the `operands`."""
    name, params = equation.primitive.name, equation.params
    shape: tuple[int, ...] = getattr(equation.outvars[0].aval, "shape", ())
    rank, (batch_size, *_, height, width, channels) = len(maps.shape), maps.shape
    if _preserves_order(equation):
        is_same = shape == (batch_size, *[1] * (len(shape) - 4), height, width, channels)
        return dataclasses.replace(maps, shape=shape) if is_same else None
    if name == "reduce_sum" and {rank - 3, rank - 2} <= set(params["axes"]):
        return _bind(equation, [lax.reduce_sum(maps.pixels, (0,)).reshape(*maps.shape[:-3], 1, 1, channels)])[0]
    if (pool := _select_pool(equation)) and (shape[0], shape[-1]) == (batch_size, channels) and all(shape):
        pooled = pool(maps.pixels.reshape(height, width, -1), (*params["window_dimensions"][-3:-1], 1))
        return FeatureMaps(shape, pooled.reshape(-1, batch_size * channels))
    return _evaluate_elementwise(equation, operands, maps) if shape == maps.shape else None


def _evaluate_elementwise(equation: JaxprEqn, operands: list[Any], maps: FeatureMaps) -> FeatureMaps | None:
    name, is_unary = equation.primitive.name, len(operands) == 1
    if name in _ELEMENTWISE_PRIMITIVES:
        if name == "add":  # a shortcut may come first
            operands = sorted(operands, key=lambda operand: not getattr(operand, "affine", None))
        first = operands[0]
        is_deferrable = isinstance(first, FeatureMaps) and first.shape == maps.shape
        is_deferrable &= equation.params.get("out_dtype") is None
        if is_deferrable and (deferred := first.defer_operation(name, operands[-1])):
            return deferred
        return FeatureMaps(maps.shape, _bind(equation, list(map(maps.broadcast_operand, operands)))[0])
    if name == "custom_jvp_call" and is_unary and _is_activation(equation.params["call_jaxpr"]):
        # Such a function, ReLU for example, is traced for `maps.shape`, but the order of the elements is irrelevant.
        pixels = maps.activate(lambda pixels: _bind(equation, [pixels.reshape(maps.shape)])[0].reshape(pixels.shape))
        return FeatureMaps(maps.shape, pixels)
    return None


def _preserves_order(equation: JaxprEqn) -> bool:
    """Returns whether `equation` changes a shape without a transpose."""
    if equation.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    axes = list(equation.params.get("dimensions") or equation.params.get("broadcast_dimensions") or ())
    return axes == sorted(axes)


def _is_activation(jaxpr: Jaxpr) -> bool:
    return jaxpr.in_avals == jaxpr.out_avals and _is_elementwise(jaxpr)


def _is_elementwise(jaxpr: Jaxpr) -> bool:
    return not jaxpr.constvars and all(
        _is_elementwise(equation.params["jaxpr"])
        if equation.primitive.name == "jit"
        else equation.primitive.name in _ELEMENTWISE_PRIMITIVES
        for equation in jaxpr.eqns
    )


def _select_pool(equation: JaxprEqn) -> Callable[[Array, tuple[int, ...]], Array] | None:
    pools = {"reduce_window_max": tile_pooling.max_pool, "reduce_window_sum": tile_pooling.sum_pool}
    pool = pools.get(equation.primitive.name)
    return pool if pool and tile_pooling.is_tiling(**equation.params) else None


def _bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]
