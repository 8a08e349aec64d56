"""The contract of `Method`, tested on every registered method."""

import functools
import inspect
import itertools
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from jaxls.smoothing.registry import METHODS

BATCH_SIZE, NUM_CLASSES, NUM_EXAMPLES = 8, 6, 12
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 3, (BATCH_SIZE, NUM_CLASSES)).astype(np.float32)
LABELS = np.where(np.arange(BATCH_SIZE) < 6, LOGITS.argmax(-1), LOGITS.argmin(-1))
IDS = np.array([3, 1, 4, 11, 5, 9, 2, 6])
WEIGHTS = np.array([1, 2, 0, 0, 1, 0.5, 1, 3], np.float32)
INPUTS = (LOGITS, LABELS, IDS, WEIGHTS)
CLASS_COUNTS = np.arange(1, NUM_CLASSES + 1)
# Only these methods update a state, and so have collectives and buffers of their own.
STATEFUL_METHODS = ["ols", "disturb_label", "ps_kd", "self_adaptive", "elr"]
OPTIONS = {"disturb_label": {"rate": 0.5}, "distillation": {"standardize": True}, "ols": {"max_confidence": 0.7}}


def assert_trees_close(actual, expected, atol=1e-5):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol, rtol=1e-5, equal_nan=False), actual, expected)


def compute_loss_and_grads(method, state, logits, labels, ids, weights, **options):
    """Returns the loss, the new state, and the gradients of the logits and of a replicated parameter."""

    def compute_loss(logits, bias):
        shifted = logits + jnp.expand_dims(bias, range(logits.ndim - 1)).astype(logits.dtype)
        return method.loss(state, shifted, labels, ids=ids, weights=weights, **options)

    grad_fn = jax.value_and_grad(compute_loss, (0, 1), has_aux=True)
    (loss, state), gradients = grad_fn(logits, jnp.zeros(logits.shape[-1]))
    return loss, state, *gradients


def build_case_method(name, **options):
    """Returns the method `name`. The teacher of `distillation` is a function of the logits, so it needs no extra."""
    method = METHODS[name](**options)
    if name != "distillation":
        return method

    def compute_loss(state, logits, labels, **arguments):
        teacher_logits = jnp.sin(jnp.where(jnp.isinf(logits), 0, logits).astype(jnp.float32))
        return method.loss(state, logits, labels, teacher_logits=teacher_logits, **arguments)

    return method._replace(loss=compute_loss)


@pytest.fixture(params=METHODS)
def case(request):
    return build_case(request.param)


@functools.cache
def build_case(name):
    """Returns a method with its state after two epochs, a jitted step, and that step's result on `INPUTS`."""
    method = build_case_method(name, **OPTIONS.get(name, {}))
    trace_count = 0

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, *inputs):
        nonlocal trace_count
        trace_count += 1
        return compute_loss_and_grads(method, state, *inputs)

    state = method.init(NUM_CLASSES, NUM_EXAMPLES, 4, CLASS_COUNTS)
    for scale in (0.5, 2):
        state = method.end_epoch(step(state, scale * LOGITS, *INPUTS[1:])[1])
    state = jax.device_get(state)

    def run_step(*inputs, state=state):
        return step(jax.tree.map(np.copy, state), *inputs)

    return SimpleNamespace(
        name=name,
        method=method,
        state=state,
        run_step=run_step,
        expected=run_step(*INPUTS),
        trace_count=trace_count,
    )


def test_loss_changes_the_state_of_only_the_stateful_methods(case):
    is_equal = jax.tree.map(np.array_equal, case.expected[1], case.state)
    assert all(jax.tree.leaves(is_equal)) == (case.name not in STATEFUL_METHODS)


def test_loss_with_updated_state_is_not_retraced(case):
    assert case.trace_count == 1


@pytest.mark.slow
def test_method_with_traced_options_and_class_counts_matches_constants(case):
    parameters = inspect.signature(METHODS[case.name]).parameters
    options = {name: parameter.default for name, parameter in parameters.items()} | OPTIONS.get(case.name, {})
    numbers = {name: np.float32([value, value / 100]) for name, value in options.items() if isinstance(value, float)}

    def run_epochs(numbers, class_counts):
        method = build_case_method(case.name, **options | numbers)

        def run_epoch(state, scale):
            results = compute_loss_and_grads(method, state, scale * LOGITS, *INPUTS[1:])
            return method.end_epoch(results[1]), results

        state = method.init(NUM_CLASSES, NUM_EXAMPLES, 4, class_counts)
        return jax.lax.scan(run_epoch, state, np.float32([0.5, 2, 1]))[1]

    results = jax.jit(jax.vmap(run_epochs))(numbers, np.stack([CLASS_COUNTS] * 2))
    assert_trees_close(jax.tree.map(lambda leaf: leaf[0, -1], results), case.expected)
    assert (results[0][0] != results[0][1]).any() == bool(numbers)


@pytest.mark.parametrize("name", STATEFUL_METHODS)
def test_loss_under_scan_and_vmap_matches_sequential_calls(name):
    case = build_case(name)
    batches = [np.stack([values, values]) for values in INPUTS]

    @jax.jit
    def scan_and_vmap(state, *batches):
        def body(state, inputs):
            loss, state, *_ = compute_loss_and_grads(case.method, state, *inputs)
            return state, loss

        stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state)
        return jax.lax.scan(body, state, batches), jax.vmap(body)(stacked, batches)

    (scanned_state, losses), (mapped_states, mapped_losses) = scan_and_vmap(case.state, *batches)
    first_loss, first_state, *_ = case.expected
    second_loss, second_state, *_ = case.run_step(*INPUTS, state=first_state)
    assert_trees_close((scanned_state, losses), (second_state, np.array([first_loss, second_loss])))
    assert_trees_close(jax.tree.map(lambda leaf: leaf[1], (mapped_states, mapped_losses)), (first_state, first_loss))


@pytest.mark.parametrize(
    ("name", "mapping"),
    [
        *itertools.product(METHODS, ["shard_map"]),
        *itertools.product(STATEFUL_METHODS, ["pmap"]),
        *itertools.product(["ols", "self_adaptive"], ["vmap", "shard_map_unchecked"]),
    ],
)
def test_loss_on_four_devices_matches_one_device(name, mapping):
    case = build_case(name)

    def device_step(state, *inputs):
        loss, state, _, gradient = compute_loss_and_grads(case.method, state, *inputs, axis_name="i")
        return loss, state, jax.lax.pmean(gradient, "i")

    expected = (*case.expected[:2], case.expected[3])
    if mapping.startswith("shard_map"):
        specs = {"in_specs": (PartitionSpec(), *[PartitionSpec("i")] * 4), "out_specs": PartitionSpec()}
        mapped = jax.shard_map(device_step, mesh=Mesh(jax.devices(), "i"), check_vma=mapping == "shard_map", **specs)
        assert_trees_close(jax.jit(mapped)(case.state, *INPUTS), expected)
        return
    mapped = getattr(jax, mapping)(device_step, in_axes=(None, 0, 0, 0, 0), axis_name="i")
    mapped = jax.jit(mapped) if mapping == "vmap" else mapped
    results = mapped(case.state, *(values.reshape(4, 2, *values.shape[1:]) for values in INPUTS))
    assert_trees_close(results, jax.tree.map(lambda leaf: np.stack([leaf] * 4), expected))


@pytest.mark.parametrize(
    ("name", "axis_type", "partitions"),
    [
        *itertools.product(METHODS, ["Explicit"], [("x", None, "y")]),
        *itertools.product([*STATEFUL_METHODS, "zipf"], ["Auto"], [("x", None, "y")]),
        *itertools.product(["ols", "ps_kd"], ["Explicit"], [("x", "y", None), (None, None, "y")]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_loss_on_a_mesh_with_two_leading_dimensions_matches_one_device(name, axis_type, partitions):
    case, mesh = build_case(name), jax.make_mesh((2, 2), ("x", "y"), (AxisType[axis_type],) * 2)
    inputs = [values.reshape(2, 4, *values.shape[1:]) for values in INPUTS]
    inputs = [jax.device_put(x, NamedSharding(mesh, PartitionSpec(*partitions[: x.ndim]))) for x in inputs]
    with jax.set_mesh(mesh):
        results = jax.jit(functools.partial(compute_loss_and_grads, case.method))(case.state, *inputs)
    loss, state, logits_grad, bias_grad = jax.device_get(results)
    assert_trees_close((loss, state, logits_grad.reshape(LOGITS.shape), bias_grad), case.expected)


def test_loss_with_invalid_zero_weight_examples_ignores_them(case):
    logits, labels, ids = LOGITS.copy(), LABELS.copy(), IDS.copy()
    logits[2], logits[3], labels[2:4], ids[2:4] = np.nan, -np.inf, (-100, 99), (IDS[0], -7)
    assert_trees_close(case.run_step(logits, labels, ids, WEIGHTS), case.expected, atol=0)
    loss, state, gradient, _ = case.run_step(logits, labels, ids, 0 * WEIGHTS)
    assert loss == 0
    assert_array_equal(gradient, 0)
    chex.assert_trees_all_equal(state, case.state)


def test_loss_with_out_of_range_label_is_nan_and_skips_its_state_update(case):
    loss, state, *_ = case.run_step(LOGITS, np.where(np.arange(BATCH_SIZE) == 0, NUM_CLASSES, LABELS), IDS, WEIGHTS)
    assert np.isnan(loss)
    assert_trees_close(state, case.run_step(LOGITS, LABELS, IDS, np.where(np.arange(BATCH_SIZE) == 0, 0, WEIGHTS))[1])


def test_loss_with_masked_classes_or_extreme_logits_is_finite(case):
    is_label = np.eye(NUM_CLASSES, dtype=bool)[LABELS]
    masked = np.roll(is_label, 1, axis=1)
    for logits in (np.where(masked, -np.inf, LOGITS), np.where(is_label, LOGITS, -np.inf), 1e3 * LOGITS, 0 * LOGITS):
        results = case.run_step(logits, *INPUTS[1:])
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
        assert_array_equal(np.asarray(results[2])[logits == -np.inf], 0)


@pytest.mark.parametrize(("name", "dtype"), [*itertools.product(METHODS, [jnp.bfloat16]), ("ols", jnp.float16)])
def test_loss_with_half_precision_logits_accumulates_in_float32(name, dtype):
    case, logits = build_case(name), LOGITS.astype(dtype)
    loss, state = jax.jit(case.method.loss)(case.state, logits, LABELS, ids=IDS, weights=WEIGHTS)
    assert loss.dtype == jnp.float32
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} <= {"float32", "int32"}
    assert_trees_close((loss, state), case.run_step(logits.astype(np.float32), *INPUTS[1:])[:2])


def test_state_after_checkpoint_round_trip_is_unchanged(tmp_path):
    mid_epoch_states = {name: build_case(name).expected[1] for name in METHODS}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", mid_epoch_states)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jax.tree.map(jnp.zeros_like, mid_epoch_states))
    chex.assert_trees_all_equal(restored, mid_epoch_states)


@pytest.mark.parametrize(
    ("name", "variant"),
    list(itertools.product(["ols", "prior", "ps_kd", "self_adaptive", "elr"], ["indices", "distributions", "devices"])),
)
@pytest.mark.slow
def test_loss_with_donated_state_does_not_copy_it(name, variant):
    num_classes, num_examples = 1000, 5000
    method = build_case_method(name, **({"distribution": np.eye(num_classes)} if name == "prior" else {}))
    state = jax.eval_shape(lambda: method.init(num_classes, num_examples, 4, np.ones(num_classes)))
    logits = np.zeros((BATCH_SIZE, num_classes), np.float32)
    step = functools.partial(compute_loss_and_grads, method)
    if variant == "devices":
        replicated, sharded = PartitionSpec(), PartitionSpec("i")
        specs = {"in_specs": (replicated, *[sharded] * 4), "out_specs": (replicated, replicated, sharded, replicated)}
        step = jax.shard_map(functools.partial(step, axis_name="i"), mesh=Mesh(jax.devices(), "i"), **specs)
    labels = logits if variant == "distributions" else LABELS
    compiled = jax.jit(step, donate_argnums=0).lower(state, logits, labels, IDS, WEIGHTS).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < num_classes**2
