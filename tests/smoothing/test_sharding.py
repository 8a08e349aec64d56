"""The plain functions on meshes. test_contract.py covers each method's loss."""

import contextlib
import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxls

RNG = np.random.default_rng(0)
SHAPE, WIDTH, NUM_CLASSES = (4, 6), 2, 64
LOGITS = RNG.normal(0, 3, (*SHAPE, NUM_CLASSES)).astype(np.float32)
LABELS, WEIGHTS = RNG.integers(NUM_CLASSES, size=SHAPE), RNG.random(SHAPE, np.float32)
HIDDEN, KERNEL = LOGITS[..., :WIDTH], LOGITS[0, :WIDTH] / 3
# The axes of the batch, the sequence and the classes.
LAYOUTS = {
    "batch": (("x", "y"), None, None),
    "classes": (None, None, ("x", "y")),
    "batch_and_classes": ("x", None, "y"),
    "batch_and_sequence": ("x", "y", None),
}
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)


def shard(mesh, values, *partitions):
    return jax.device_put(values, NamedSharding(mesh, P(*partitions)))


def count_collective_elements(compiled):
    """Returns the number of elements in each result of each collective."""
    results = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-permute|reduce-scatter)\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def compute_logit_losses(logits, labels, weights):
    targets = jaxls.smooth_labels(labels, 0.2, NUM_CLASSES)
    losses = {
        "indices": jaxls.cross_entropy(logits, labels, 0.1, weights=weights, ignore_index=3),
        "distributions": jaxls.cross_entropy(logits, targets, 0.1, weights=weights, reduction="sum"),
        "unreduced": jaxls.cross_entropy(logits.swapaxes(1, 2), labels, 0.1, axis=1, reduction="none"),
        "binary": jaxls.binary_cross_entropy(logits, targets, 0.1, weights=weights, reduction="none"),
    }
    return sum(loss.mean() for loss in losses.values()), losses


@jax.jit
@functools.partial(jax.value_and_grad, argnums=(0, 1, 2), has_aux=True)
def compute_linear_losses(hidden, kernel, bias, labels):
    total, losses = (
        jaxls.linear_cross_entropy(hidden, kernel, labels, 0.1, bias=bias, chunk_size=5, reduction=reduction)
        for reduction in ("mean", "none")
    )
    return total + losses.mean(), losses


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.slow
def test_losses_on_a_mesh_match_one_device_and_do_not_gather_the_logits(axis_type, layout):
    mesh, (*rows, classes) = make_mesh(axis_type), LAYOUTS[layout]
    arguments = shard(mesh, LOGITS, *rows, classes), shard(mesh, LABELS, *rows), shard(mesh, WEIGHTS, *rows)
    with jax.set_mesh(mesh):
        compiled = compute_logit_losses.lower(*arguments).compile()
    (_, losses), gradient = results = compiled(*arguments)
    assert_trees_close(jax.device_get(results), compute_logit_losses(LOGITS, LABELS, WEIGHTS))
    # A row may exchange one statistic per device. A device's shard of the logits is four times as large.
    assert max(count_collective_elements(compiled)) <= 4 * LABELS.size
    assert gradient.sharding.is_equivalent_to(arguments[0].sharding, 3)
    assert losses["unreduced"].sharding.is_equivalent_to(arguments[1].sharding, 2)


@pytest.mark.parametrize(
    ("axis_type", "layout"),
    [*((AxisType.Explicit, layout) for layout in LAYOUTS), (AxisType.Auto, "batch_and_classes")],
)
@pytest.mark.slow
def test_linear_cross_entropy_on_a_mesh_matches_one_device(axis_type, layout):
    mesh, (*rows, classes) = make_mesh(axis_type), LAYOUTS[layout]
    # The kernel's first axis is sharded like the batch, as in fully sharded data parallelism.
    kernel = shard(mesh, KERNEL, "x" if rows[0] else None, classes)
    arguments = shard(mesh, HIDDEN, *rows), kernel, shard(mesh, KERNEL[0], classes), shard(mesh, LABELS, *rows)
    compiled = compute_linear_losses.lower(*arguments).compile()
    assert_trees_close(jax.device_get(compiled(*arguments)), compute_linear_losses(HIDDEN, KERNEL, KERNEL[0], LABELS))
    if classes:
        assert not re.search(rf"f32\[[\d,]*\b{NUM_CLASSES}\b", compiled.as_text())


@pytest.mark.parametrize("has_context", [False, True])
def test_losses_outside_jit_on_an_explicit_mesh_match_one_device(has_context):
    def compute_losses(logits, hidden, labels):
        return jaxls.cross_entropy(logits, labels, 0.1), jaxls.linear_cross_entropy(hidden, KERNEL, labels)

    mesh = make_mesh()
    with jax.set_mesh(mesh) if has_context else contextlib.nullcontext():
        actual = compute_losses(shard(mesh, LOGITS, "x", None, "y"), shard(mesh, HIDDEN, "x"), shard(mesh, LABELS, "x"))
    assert_trees_close(jax.device_get(actual), jax.jit(compute_losses)(LOGITS, HIDDEN, LABELS))


def test_ols_with_sharded_state_and_traced_option_matches_one_device_and_keeps_the_sharding():
    @jax.jit
    def run_epoch(state, logits, labels, alpha):
        method = jaxls.ols(alpha)
        terms, state = method.terms(state, logits, labels)
        state = method.end_epoch(state)
        return state, terms, method.targets(state, labels), method.targets(state, labels, logits=logits)

    mesh, state, labels = make_mesh(), jaxls.ols().init(NUM_CLASSES), LOGITS.argmax(-1)
    sharded_state = jax.tree.map(lambda leaf: shard(mesh, leaf, *[None, "y"][: leaf.ndim]), state)
    logits = shard(mesh, LOGITS, "x", None, "y")
    actual = run_epoch(sharded_state, logits, shard(mesh, labels, "x"), shard(mesh, jnp.float32(0.3)))
    assert_trees_close(jax.device_get(actual), run_epoch(state, LOGITS, labels, 0.3))
    assert actual[0].learned.sums.sharding.spec == P(None, "y")
    assert [actual[1].losses.sharding.spec, actual[3].sharding.spec] == [P("x", None), logits.sharding.spec]
