import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jaxls.kernels.substitution import substitute_cpu_kernels

LAYOUT = ("NHWC", "HWIO", "NHWC")
RNG = np.random.default_rng(0)
IMAGES, KERNEL = RNG.normal(size=(2, 6, 5, 4)).astype(np.float32), RNG.normal(0, 0.3, (2, 2, 4, 4)).astype(np.float32)
ROW, MASK = RNG.normal(size=(1, 1, 1, 4)).astype(np.float32), RNG.normal(size=(1, 6, 1, 4)) > 0


def convolve(maps, kernel):
    return lax.conv_general_dilated(maps, kernel, (1, 1), "SAME", dimension_numbers=LAYOUT)


def normalize(maps):
    mean = lax.pmean(maps.mean((1, 2), keepdims=True), "examples")
    return (maps - mean) * lax.rsqrt(lax.pmean(jnp.square(maps).mean((1, 2), keepdims=True), "examples")) + ROW


@jax.custom_jvp
def sort_channels(maps):
    return jnp.sort(maps)


sort_channels.defjvp(lambda primals, tangents: jax.jvp(jnp.sort, primals, tangents))

# These stay in the layout of the kernels.
FUSED_LAYERS = {
    "batch norm": lambda maps: nnx.relu(normalize(maps)),
    "shortcut first": lambda maps: nnx.relu(maps + normalize(maps)) * ROW,
    "two shortcuts": lambda maps: nnx.relu6(normalize(maps) + maps + normalize(-maps)),
    "reversed operands": lambda maps: ROW - ROW * normalize(maps) - maps,
    "squeeze and excitation": lambda maps: nnx.gelu(maps) * nnx.sigmoid(maps.mean((1, 2), keepdims=True)),
    "pools": lambda maps: nnx.avg_pool(nnx.max_pool(maps + ROW, (2, 1), (2, 1)), (1, 2), (1, 2)),
    "bfloat16": lambda maps: (maps.astype(jnp.bfloat16) > ROW.astype(jnp.bfloat16)) * maps,
}
OTHER_LAYERS = {
    "mask": lambda maps: jnp.where(MASK, normalize(maps), 0) + MASK,
    "layer norm": lambda maps: jax.nn.standardize(maps + ROW),
    "reshape": lambda maps: (maps * ROW).reshape(1, 5, 6, 4),
    "sum over one axis": lambda maps: maps.sum(1, keepdims=True) + maps,
    "pool over channels": lambda maps: lax.reduce_window(maps, 0.0, lax.add, *[(1, 1, 1, 2)] * 2, "VALID").repeat(2, 3),
    "custom derivative": lambda maps: sort_channels(maps + ROW),
}


def build_network(layer):
    def apply(image, kernel):
        return convolve(layer(convolve(image[None], kernel)), kernel)

    return jax.vmap(apply, (0, None), axis_name="examples")


def assert_same_value_and_grads(function, *operands):
    actual, expected = (
        jax.jit(jax.value_and_grad(lambda *args, each=each: jnp.sin(each(*args)).sum(), (0, 1)))(*operands)
        for each in (substitute_cpu_kernels(function), function)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layers", [FUSED_LAYERS, OTHER_LAYERS], ids=["fused", "other"])
def test_substitute_cpu_kernels_keeps_the_value_and_gradients(layers):
    network = build_network(lambda maps: jnp.concatenate([layer(maps)[:, :3, :2] for layer in layers.values()], 1))
    assert_same_value_and_grads(network, IMAGES, KERNEL)


def test_substitute_cpu_kernels_transposes_only_for_operations_that_require_it():
    def count_transposes(layer):
        jaxpr = jax.make_jaxpr(substitute_cpu_kernels(build_network(layer)))(IMAGES, KERNEL)
        shapes = [each.outvars[0].aval.shape for each in jaxpr.eqns if each.primitive.name == "transpose"]
        return sum(np.prod(shape) > ROW.size * len(IMAGES) for shape in shapes)

    baseline = count_transposes(lambda maps: maps)
    assert {name: count_transposes(layer) for name, layer in FUSED_LAYERS.items()} == dict.fromkeys(
        FUSED_LAYERS, baseline
    )
    assert count_transposes(OTHER_LAYERS["mask"]) > baseline


def test_substitute_cpu_kernels_with_tied_values_keeps_the_value_and_gradients():
    @functools.partial(jax.vmap, in_axes=(0, None))
    def compute_features(image, kernel):
        maps = jax.jit(convolve)(nnx.max_pool(image[None], (2, 1), (2, 1)), kernel)
        return nnx.max_pool(nnx.avg_pool(nnx.relu(maps), (1, 2), (1, 2)), (2, 2), (1, 1))

    text = str(jax.make_jaxpr(substitute_cpu_kernels(compute_features))(IMAGES, KERNEL))
    counts = [text.count(name) for name in ("conv_general_dilated", "reduce_window_sum", "reduce_window_max")]
    assert counts == [0, 0, 1]  # the last pool's windows overlap
    assert_same_value_and_grads(compute_features, (IMAGES / 3).round(), KERNEL)
