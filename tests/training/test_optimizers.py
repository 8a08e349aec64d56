import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from jaxls.models.layers import Offset
from jaxls.training.muon import scale_by_muon
from jaxls.training.optimizers import OPTIMIZERS, OptimizerConfig, create_optimizer

RANDOM = np.random.default_rng(0)
PARAMS = nnx.State(
    {
        "kernel": nnx.Param(RANDOM.normal(size=(3, 3, 4, 5)).astype(np.float32)),
        "head": nnx.Param(RANDOM.normal(size=(5, 2)).astype(np.float32)),
        "offset": Offset(np.ones(5, np.float32)),
    }
)
VALUES = nnx.to_pure_dict(PARAMS)
GRADIENT = jax.tree.map(lambda value: RANDOM.normal(size=value.shape).astype(np.float32), VALUES)


def iterate_updates(name, steps):
    config = OptimizerConfig(name, **OPTIMIZERS[name].defaults, total_steps=8, batch_size=2000)
    optimizer = OPTIMIZERS[name].build(config, PARAMS)
    state, update = optimizer.init(VALUES), jax.jit(optimizer.update)
    for _ in range(steps):
        result, state = update(GRADIENT, state, VALUES)
        yield result


def test_muon_at_the_first_step_matches_the_formula():
    (first,) = iterate_updates("muon", 1)
    matrix = GRADIENT["kernel"].reshape(-1, 5).T / np.linalg.norm(GRADIENT["kernel"])
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    rescaled = VALUES["kernel"] * 5**0.5 / np.linalg.norm(VALUES["kernel"])
    assert_allclose(
        optax.apply_updates(VALUES, first)["kernel"], rescaled - 0.12 * matrix.T.reshape(3, 3, 4, 5), atol=1e-5
    )
    for name, rate in (("offset", 0.053), ("head", 0.67 / 256**2)):
        assert_allclose(first[name], -1.85 * (rate * 2000 * GRADIENT[name] + 1e-6 * 2000 * VALUES[name]), rtol=1e-4)


@pytest.mark.parametrize(("mean", "tolerance"), [(0, 1e-5), (100, 1e-3)], ids=["full_rank", "nearly_rank_one"])
def test_scale_by_muon_over_three_steps_matches_optax(mean, tolerance):
    gradients = np.random.default_rng(1).normal(mean, size=(3, 3, 3, 16, 32)).astype(np.float32)
    transform, nesterov = scale_by_muon(0.6), optax.trace(0.6, nesterov=True)
    reference = optax.chain(nesterov, optax.contrib.scale_by_muon(ns_steps=3, beta=0))
    state, reference_state = transform.init(gradients[0]), reference.init(gradients[0].reshape(-1, 32))
    for gradient in gradients:
        actual, state = jax.jit(transform.update)(gradient, state)
        expected, reference_state = jax.jit(reference.update)(gradient.reshape(-1, 32), reference_state)
        assert np.linalg.norm(actual.reshape(-1, 32) - expected) < tolerance * np.linalg.norm(expected)


def test_muon_with_batched_kernels_gives_the_same_directions():
    shapes = {"a": (3, 3, 4, 8), "b": (3, 3, 8, 5), "c": (1, 1, 16, 8), "d": (3, 3, 8, 8)}
    grads = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    transforms = (scale_by_muon(0.6, batched=batched) for batched in (False, True))
    chex.assert_trees_all_close(*(jax.jit(each.update)(grads, each.init(grads))[0] for each in transforms), atol=1e-5)


def test_muon_with_a_zero_kernel_takes_a_finite_step():
    config = OptimizerConfig("muon", 0.12, 0.6, 0, total_steps=8, batch_size=100)
    optimizer, params = OPTIMIZERS["muon"].build(config, PARAMS), VALUES | {"kernel": 0 * VALUES["kernel"]}
    update = optimizer.update(GRADIENT, optimizer.init(params), params)[0]["kernel"]
    assert (update * GRADIENT["kernel"]).sum() < 0


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_optimizer_at_the_first_step_opposes_the_gradient(name):
    (first,) = iterate_updates(name, 1)
    assert all((first[key] * GRADIENT[key]).sum() < 0 for key in VALUES)


def test_cosine_schedule_with_warmup_spans_the_run():
    rate = OptimizerConfig(
        "sgd", 1, 0, 0, schedule="cosine", warmup=0.1, total_steps=1000, batch_size=1
    ).create_schedule(2)
    assert_allclose([rate(step) for step in (0, 500, 1000)], [0.02, 1, 0], atol=1e-6)


def test_step_schedule_over_300_epochs_decays_at_150_and_225():
    rate = OptimizerConfig(
        "sgd", 1, 0, 0, schedule="steps", milestones="0.5,0.75", total_steps=300 * 390, batch_size=1
    ).create_schedule(0.1)
    steps = [epoch * 390 + offset for epoch in (150, 225) for offset in (-1, 0)]
    assert_allclose([rate(step) for step in steps], [0.1, 0.01, 0.01, 0.001], rtol=1e-6)


def test_create_optimizer_with_head_rate_scales_only_the_head():
    params = {"head": {"kernel": np.ones(2)}, "stem": np.ones(2)}
    optimizer = create_optimizer(OptimizerConfig("sgd", 0.1, 0, 0, total_steps=8, batch_size=1, head_rate=30), params)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    np.testing.assert_allclose([updates["head"]["kernel"], updates["stem"]], [[-3, -3], [-0.1, -0.1]], 1e-6)
