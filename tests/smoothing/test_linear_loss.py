import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import jaxls
from jaxls.errors import InputError

RNG = np.random.default_rng(0)
SHAPE, WIDTH, NUM_CLASSES = (4, 7), 6, 10
LABELS = RNG.integers(1, NUM_CLASSES, size=SHAPE)
INPUTS = {
    "hidden": RNG.normal(size=(*SHAPE, WIDTH)).astype(np.float32),
    "kernel": RNG.normal(size=(WIDTH, NUM_CLASSES)).astype(np.float32),
}
OPTIONS = {
    "bias": RNG.normal(size=NUM_CLASSES).astype(np.float32),
    "weights": RNG.random(SHAPE, np.float32),
    "label_smoothing": np.float32(0.1),
    "z_loss": np.float32(0.01),
    "logit_soft_cap": np.float32(3),
}
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)


def compute_dense_loss(
    hidden, kernel, labels, label_smoothing, bias, weights, z_loss, logit_soft_cap, reduction="mean"
):
    logits = logit_soft_cap * jnp.tanh((hidden @ kernel + bias[None, None]) / logit_soft_cap)
    losses = jaxls.cross_entropy(logits, labels, label_smoothing, reduction="none")
    losses = weights * (losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def make_grad_fn(loss_fn, **options):
    """Returns the jitted loss and gradients of `inputs`. The cotangents differ from 1, and between rows."""

    def compute_gradients(inputs, labels):
        loss, pullback = jax.vjp(lambda inputs: loss_fn(**inputs, labels=labels, **options), inputs)
        return loss, *pullback(jnp.cos(loss))

    return jax.jit(compute_gradients)


@pytest.mark.parametrize(("reduction", "chunk_size"), [("mean", 5), ("sum", None), ("none", 9)])
def test_linear_cross_entropy_with_all_options_matches_the_dense_loss_and_gradients(reduction, chunk_size):
    actual = make_grad_fn(jaxls.linear_cross_entropy, reduction=reduction, chunk_size=chunk_size)(
        INPUTS | OPTIONS, LABELS
    )
    expected = make_grad_fn(compute_dense_loss, reduction=reduction)(INPUTS | OPTIONS, LABELS)
    assert_trees_close(actual, expected, atol=2e-4)


def test_linear_cross_entropy_with_ignored_rows_and_masked_class_equals_the_loss_without_them():
    grad_fn = make_grad_fn(jaxls.linear_cross_entropy, ignore_index=-100, chunk_size=5, logit_soft_cap=3, z_loss=0.1)
    inputs, labels = INPUTS | {"hidden": INPUTS["hidden"].copy(), "bias": OPTIONS["bias"].copy()}, LABELS.copy()
    inputs["hidden"][0], labels[0], inputs["bias"][0], inputs["label_smoothing"] = np.nan, -100, -np.inf, 0.1
    loss, gradients = grad_fn(inputs, labels)
    subset = {"hidden": inputs["hidden"][1:], "kernel": inputs["kernel"][:, 1:], "bias": inputs["bias"][1:]}
    expected_loss, expected = grad_fn(inputs | subset, labels[1:] - 1)
    for name, padding in {"hidden": [(1, 0), (0, 0), (0, 0)], "kernel": [(0, 0), (1, 0)], "bias": (1, 0)}.items():
        expected[name] = np.pad(expected[name], padding)
    assert_trees_close((loss, gradients), (expected_loss, expected))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(grad_fn(inputs, np.full(SHAPE, -100))))
    loss, gradients = grad_fn(inputs, np.where(labels == 1, NUM_CLASSES, labels))
    assert np.isnan(loss)
    assert np.isnan(gradients["kernel"]).any()


@pytest.mark.parametrize("kernel_dtype", [jnp.bfloat16, jnp.float32])
def test_linear_cross_entropy_in_bfloat16_accumulates_in_float32(kernel_dtype):
    """With one row per chunk, a bfloat16 sum of the kernel's gradient would stop growing after 256 equal terms."""
    hidden, kernel = (
        np.tile(INPUTS["hidden"][0, :1], (1024, 1)).astype(jnp.bfloat16),
        INPUTS["kernel"].astype(jnp.bfloat16),
    )
    grad_fn, labels = make_grad_fn(jaxls.linear_cross_entropy, chunk_size=1), np.zeros(1024, int)
    loss, gradients = grad_fn({"hidden": hidden, "kernel": kernel.astype(kernel_dtype)}, labels)
    expected_loss, expected = grad_fn({"hidden": np.float32(hidden), "kernel": np.float32(kernel)}, labels)
    assert (loss.dtype, gradients["hidden"].dtype, gradients["kernel"].dtype) == (
        np.float32,
        jnp.bfloat16,
        kernel_dtype,
    )
    assert_allclose(loss, expected_loss, rtol=1e-5)
    assert_allclose(np.float32(gradients["kernel"]), expected["kernel"], rtol=0.01)


@pytest.mark.parametrize("mapping", ["pmap", "vmap", "shard_map"])
def test_linear_cross_entropy_with_axis_name_matches_one_device(mapping):
    def compute_gradient(kernel, hidden, labels, weights, axis_name="i"):
        loss, gradient = jax.value_and_grad(jaxls.linear_cross_entropy, 1)(
            hidden, kernel, labels, 0.1, weights=weights, chunk_size=3, axis_name=axis_name
        )
        return loss, jax.lax.pmean(gradient, axis_name or ())

    if mapping == "shard_map":
        specs = {"in_specs": (PartitionSpec(), *[PartitionSpec("i")] * 3), "out_specs": PartitionSpec()}
        mapped = jax.jit(jax.shard_map(compute_gradient, mesh=Mesh(jax.devices(), "i"), **specs))
    else:
        mapped = getattr(jax, mapping)(compute_gradient, axis_name="i", in_axes=(None, 0, 0, 0), out_axes=None)
    arguments = INPUTS["kernel"], INPUTS["hidden"], LABELS, OPTIONS["weights"]
    expected = jax.jit(functools.partial(compute_gradient, axis_name=None))(*arguments)
    assert_trees_close((jax.jit(mapped) if mapping == "vmap" else mapped)(*arguments), expected)


def test_linear_cross_entropy_gradient_has_three_matmuls_and_an_eighth_of_the_dense_memory():
    def lower_gradient(loss_fn):
        shapes = jax.ShapeDtypeStruct((4096, 512), np.float32), jax.ShapeDtypeStruct((512, 50_304), np.float32)
        return jax.jit(jax.value_and_grad(loss_fn, (0, 1))).lower(*shapes, np.zeros(4096, int), 0.1)

    chunked = lower_gradient(jaxls.linear_cross_entropy)
    dense = lower_gradient(lambda hidden, kernel, *arguments: jaxls.cross_entropy(hidden @ kernel, *arguments))
    assert chunked.as_text().count("stablehlo.dot_general") == 3
    chunked_bytes, dense_bytes = (
        lowered.compile().memory_analysis().temp_size_in_bytes for lowered in (chunked, dense)
    )
    assert chunked_bytes <= dense_bytes / 8


def test_linear_cross_entropy_without_rows_is_zero():
    assert jax.jit(jaxls.linear_cross_entropy)(np.zeros((0, WIDTH)), INPUTS["kernel"], np.zeros(0, int)) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": INPUTS["kernel"].T}, r"shapes \(..., D\) and \(D, K\)"),
        ({"kernel": INPUTS["kernel"][:, :1]}, "use binary_cross_entropy"),
        ({"labels": LABELS[..., None]}, r"integer labels of shape \(4, 7\)"),
        ({"labels": 1.0 * LABELS}, "not float64 labels"),
        ({"labels": -LABELS}, "is outside the range 0 to 9"),
        ({"bias": np.zeros(WIDTH)}, r"bias must have shape \(10,\)"),
        ({"chunk_size": 0}, "positive integer"),
        ({"z_loss": -1}, "at least 0"),
        ({"logit_soft_cap": 0}, "above 0"),
        ({"reduction": "average"}, "unknown reduction"),
    ],
)
def test_linear_cross_entropy_with_invalid_arguments_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: jaxls.linear_cross_entropy(**INPUTS | {"labels": LABELS} | arguments))
