import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxls.kernels.conv_general import conv_general_dilated

LAYOUT = ("NHWC", "HWIO", "NHWC")
IMAGES = np.random.default_rng(0).normal(size=(2, 6, 5, 16)).astype(np.float32)


def make_kernel(*shape):
    return np.random.default_rng(1).normal(0, 0.1, shape).astype(np.float32)


def compute_value_and_grads(function, *arguments):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1)))(*arguments)


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel_shape", "stride", "padding", "options", "is_fast"),
    [
        ((3, 3, 16, 4), 2, "SAME", {}, True),
        ((3, 3, 8, 4), 1, ((0, 3), (2, 0)), {"feature_group_count": 2}, True),
        ((2, 2, 16, 4), 3, ((1, 2), (3, 1)), {}, True),
        ((4, 6, 2, 2), 1, "VALID", {"dimension_numbers": ("NCHW", "OIHW", "WCNH")}, True),
        ((1, 1, 16, 4), 2, "SAME", {}, True),
        ((3, 3, 1, 16), 2, "SAME", {"feature_group_count": 16}, True),
        ((3, 3, 1, 16), 1, "VALID", {"feature_group_count": 16}, True),
        ((5, 5, 1, 16), 1, ((4, 0), (1, 6)), {"feature_group_count": 16}, True),
        ((5, 5, 16, 4), 1, "VALID", {}, True),
        ((12, 6, 4, 4), 2, "SAME", {"dimension_numbers": ("NCHW", "OIHW", "NHWC")}, True),
        ((3, 6, 4, 4), 2, "SAME", {"dimension_numbers": ("NCHW", "OIHW", "NHWC")}, False),
        ((5, 5, 16, 4), 2, "SAME", {}, False),
        ((3, 1, 16, 4), 1, "SAME", {}, False),
        ((3, 3, 16, 4), 1, ((-1, 0), (1, 1)), {}, False),
        ((3, 3, 16, 4), 1, "SAME", {"rhs_dilation": (2, 2)}, False),
        ((3, 3, 16, 4), 1, "SAME", {"precision": "highest"}, False),
    ],
)
def test_conv_general_dilated_matches_lax_in_value_and_gradients(kernel_shape, stride, padding, options, is_fast):
    options = {"window_strides": (stride, stride), "padding": padding, "dimension_numbers": LAYOUT} | options
    actual, expected = (functools.partial(each, **options) for each in (conv_general_dilated, lax.conv_general_dilated))
    operands = (IMAGES, make_kernel(*kernel_shape))
    jaxpr = jax.make_jaxpr(actual)(*operands)
    assert jaxpr.out_avals[0].shape == jax.eval_shape(expected, *operands).shape
    assert ("conv_general_dilated" not in str(jaxpr)) == is_fast
    if is_fast:
        assert_close(compute_value_and_grads(actual, *operands), compute_value_and_grads(expected, *operands))


@pytest.mark.parametrize("transform", ["vmap", "shard_map", "explicit"])
def test_conv_general_dilated_in_flax_under_each_transform_matches_lax(transform):
    axis_type = AxisType.Explicit if transform == "explicit" else AxisType.Auto
    mesh, spec = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices()[:2]), PartitionSpec("batch")
    kernel = make_kernel(2, 2, 16, 4)

    def make_function(function):
        conv = nnx.Conv(
            16,
            4,
            (2, 2),
            use_bias=False,
            conv_general_dilated=function,
            kernel_init=lambda *_: kernel,
            rngs=nnx.Rngs(0),
        )
        return lambda images, kernel: nnx.merge(nnx.graphdef(conv), {"kernel": kernel})(images)

    function, expected_function = map(make_function, (conv_general_dilated, lax.conv_general_dilated))
    if transform == "explicit":  # there, lax's own gradient requires out_sharding
        images = jax.device_put(IMAGES, NamedSharding(mesh, spec))
        assert_close(np.asarray(jax.jit(function)(images, kernel)), expected_function(IMAGES, kernel))
        return
    in_specs = (spec, PartitionSpec())
    mapped = (
        jax.vmap(function, (0, None))
        if transform == "vmap"
        else jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=spec)
    )
    actual = jax.device_get(compute_value_and_grads(mapped, IMAGES, kernel))
    assert_close(actual, compute_value_and_grads(expected_function, IMAGES, kernel))
