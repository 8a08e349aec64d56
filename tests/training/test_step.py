import dataclasses
import functools
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxls.config import Config
from jaxls.data.batch_plan import BatchConfig, make_batch_plan
from jaxls.data.dataset import Dataset, Split
from jaxls.data.preprocessing import ImagePreprocessor, View
from jaxls.data.sampler import TrainBatch
from jaxls.data.sources.registry import load_dataset
from jaxls.kernels.backend import MATMUL_BACKEND, XLA_BACKEND
from jaxls.models.layers import get_eval_graph
from jaxls.runtime.compute_policy import ComputePolicy, select_compute_policy
from jaxls.runtime.data_parallel import DEVICE_AXIS
from jaxls.training.step import Supervision, train_step
from jaxls.training.trainer import Trainer

RANDOM = np.random.default_rng(0)


def make_random_split(size):
    return Split.from_arrays(RANDOM.integers(256, size=(size, 6, 6, 1), dtype=np.uint8), np.arange(size) % 3)


DATASET = Dataset(make_random_split(75), make_random_split(2051), ("a", "b", "c"))
CONFIG = Config(smoothing="ols", width=0.03, batch_size=24, norm_group_size=6, epochs=2, shift=0.2, learning_rate=0.02)


def create_trainer(device_count=1, backend=MATMUL_BACKEND, **changes):
    """Returns a trainer, its compiled steps and the replicated initial state."""
    config, policy = dataclasses.replace(CONFIG, **changes), ComputePolicy(backend, jnp.float32, use_loops=True)
    with mock.patch("jaxls.models.speednet._WIDTHS", (256,)):  # one group compiles sooner
        trainer = Trainer(config, DATASET, jax.devices()[:device_count], policy)
    steps = trainer.get_steps(config.smoothing)
    return trainer, steps, trainer.parallel.replicate(steps.create_state(0))


def train_one_epoch(*arguments, **changes):
    trainer, steps, state = create_trainer(*arguments, **changes)
    for chunk in trainer.loader.iterate_chunks(0, 0):
        if chunk.end_step <= 3:
            state = steps.run_steps(state, chunk, chunk.end_step - int(state.step), 1)
    return jax.device_get(state)


@pytest.mark.parametrize(
    ("changes", "partitioning"),
    [
        ({"mixup": 1.0, "cutmix": 1.0}, {"parallel": "shard_map", "stream": True}),
        ({"smoothing": "self_adaptive,start_epoch=0,momentum=0.5", "optimizer": "muon"}, {"accumulate": 2}),
    ],
    ids=["ols_mixed_streamed_shard_map", "self_adaptive_muon_accumulated_pmap"],
)
def test_train_step_with_any_partitioning_gives_the_same_state(changes, partitioning, monkeypatch):
    """One device with the whole batch and native convolutions, against four with norm groups that span them."""
    monkeypatch.setattr("jaxls.data.loader._CHUNK_BYTES", 2 * 2 * 24 * 36)  # two steps, so the last is short
    expected, actual = (
        train_one_epoch(1, XLA_BACKEND, **changes),
        train_one_epoch(4, MATMUL_BACKEND, **changes, **partitioning),
    )
    assert expected.step == expected.finite_step_count == 3
    chex.assert_tree_all_finite(expected)
    chex.assert_trees_all_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_speednet_from_its_real_initialization_is_the_same_on_one_and_four_devices():
    """Identity kernels copy the digits' flat background, so the max pools are full of ties."""
    config = Config(dataset="digits", optimizer="muon", width=0.1, warmup=0, precision="float32")
    dataset, params = load_dataset("digits"), []
    for device_count in (1, 4):
        trainer = Trainer(config, dataset, jax.devices()[:device_count])
        steps = trainer.get_steps("hard")
        state = trainer.parallel.replicate(steps.create_state(0))
        params.append(
            jax.device_get(steps.run_steps(state, next(trainer.loader.iterate_chunks(0, 0)), 1, 1).variables.params)
        )
    chex.assert_trees_all_close(*params, atol=1e-5)


def test_sample_batch_within_an_epoch_gives_distinct_examples_with_their_labels():
    trainer, _, _ = create_trainer(2, shift=0)
    sampler, normalization = trainer.sampler, trainer.network.normalization
    sample_batch = jax.pmap(
        lambda step, data: sampler.sample_batch(step, 0, normalization, data, None, 1), DEVICE_AXIS, in_axes=(0, None)
    )
    epochs = [jax.device_get(chunk.epoch_data) for chunk in trainer.loader.iterate_chunks(0, 0)]
    batches = [jax.device_get(sample_batch(np.full(2, step), epochs[step // 3])) for step in range(4)]
    assert len(np.unique([batch.ids for batch in batches[:3]])) == 72
    assert set(batches[0].ids.ravel()) != set(batches[3].ids.ravel())
    ids = batches[0].ids.ravel()
    assert_array_equal(batches[0].labels.ravel(), DATASET.train.labels[ids])
    expected = normalization.apply(DATASET.train.read_inputs(ids))
    assert_allclose(batches[0].inputs.reshape(expected.shape), expected, atol=1e-5)


@pytest.fixture(scope="module")
def trained():
    trainer, steps, initial_state = create_trainer()
    return (
        trainer.network,
        initial_state,
        steps.run_steps(initial_state, next(trainer.loader.iterate_chunks(0, 0)), 2, 1),
    )


def test_run_steps_donates_the_state(trained):
    _, initial_state, _ = trained
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((initial_state.variables.params, initial_state.opt_state)))


def test_train_step_over_epochs_seeds_rates_strengths_and_dispatch_sizes_is_traced_once(monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr("jaxls.training.step_factory.train_step", chex.assert_max_traces(train_step, n=1))
    trainer, _, _ = create_trainer(model="tiny:GrayNet")
    for seed, spec, rate in ((0, "ols", 0.02), (1, "ols,alpha=0.25", 0.01)):
        steps = trainer.get_steps(spec, rate)
        state = trainer.parallel.replicate(steps.create_state(seed))
        for chunk in trainer.loader.iterate_chunks(seed, 0):
            state = steps.end_period(steps.run_steps(steps.run_steps(state, chunk, 1, 1), chunk, 2, 1))
        assert state.finite_step_count == 6


def test_methods_that_share_programs_trace_once_and_give_the_states_of_their_own_programs(monkeypatch):
    config = dataclasses.replace(CONFIG, model="tiny:GrayNet")
    specs = ["ols", "elr", "ols,alpha=0.25"]

    def train_methods(shared_specs):
        trainer = Trainer(config, DATASET, jax.devices()[:2], specs=shared_specs)
        for steps in map(trainer.get_steps, specs):
            state = trainer.parallel.replicate(steps.create_state(0))
            for chunk in trainer.loader.iterate_chunks(0, 0):
                state = steps.end_period(steps.run_steps(state, chunk, 1, 1))
            yield jax.device_get(state)

    expected = list(train_methods([]))
    monkeypatch.setattr("jaxls.training.step_factory.train_step", traced_step := mock.Mock(wraps=train_step))
    chex.assert_trees_all_close(list(train_methods(specs)), expected, atol=1e-6)
    assert traced_step.call_count == 1


def test_method_with_a_large_state_has_its_own_programs(monkeypatch):
    monkeypatch.setattr("jaxls.training.step_cache._MAX_SHARED_STATE_BYTES", 500)
    monkeypatch.setattr("jaxls.training.step_cache.share_programs", share_programs := mock.Mock(return_value=[]))
    config = dataclasses.replace(CONFIG, model="tiny:GrayNet")
    Trainer(config, DATASET, jax.devices()[:1], specs=["ols", "elr", "hard"]).get_steps("elr")
    assert [member.factory.spec for member in share_programs.call_args.args[0]] == ["hard", "ols"]


def test_train_step_with_labels_of_another_batch_shape_is_refused():
    _, _, state = create_trainer()
    batch = TrainBatch(np.zeros((1, 6, 6, 6, 1)), np.zeros((6, 1), int), np.zeros((1, 6), int), np.zeros((1, 6), int))
    with pytest.raises(AssertionError, match="shape prefix"):
        train_step(state, batch, graph=None, method=None, optimizer=None)


@pytest.mark.parametrize("flipped", [False, True])
def test_evaluator_with_a_partial_last_batch_matches_the_model_and_changes_no_state(trained, flipped):
    network, _, state = trained
    before = jax.tree.map(np.copy, state)

    @jax.jit
    def compute_reference(variables, images):
        return variables.merge(get_eval_graph(network.template))(variables.normalization.apply(images))

    expected = compute_reference(state.variables, DATASET.test.read_inputs()[:, :, :: -1 if flipped else 1])
    assert_allclose(network.evaluator.compute_logits(state.variables, DATASET.test, View(flipped)), expected, atol=1e-4)
    assert before.method_state.learned.counts.sum() > 0
    chex.assert_trees_all_equal(state, before)


def test_evaluator_on_a_split_that_it_has_seen_transfers_nothing(trained, monkeypatch):
    network, _, state = trained
    expected = network.evaluator.compute_logits(state.variables, DATASET.test)
    monkeypatch.setattr(network.parallel, "shard", None)
    assert_array_equal(network.evaluator.compute_logits(state.variables, DATASET.test), expected)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_lowered_steps_on_each_platform_are_a_loop_without_host_calls(platform):
    """On an accelerator, its convolutions are XLA's, in bfloat16."""
    policy = select_compute_policy("auto", on_cpu=platform == "cpu", uses_backend=True)
    trainer = Trainer(CONFIG, DATASET, jax.devices()[:1], policy)
    steps, data = trainer.get_steps("ols"), jax.device_get(next(trainer.loader.iterate_chunks(0, 0)).epoch_data)
    mapped = jax.vmap(
        functools.partial(steps.trace_steps, 1, streamed_inputs=None), None, axis_size=1, axis_name=DEVICE_AXIS
    )
    program = (
        jax.jit(mapped)
        .trace(steps.create_state(0), data, 2, steps.hyperparameters, Supervision())
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    assert "stablehlo.while" in program
    assert not re.search("callback|infeed|outfeed|stablehlo.send", program)
    if platform != "cpu":
        convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
        assert len(convolutions) == 1 + 6 * 3 - 1  # nothing before the first trained layer needs a gradient
        assert all("xf32>" not in line for line in convolutions)


@pytest.mark.parametrize(
    ("batch_size", "devices", "expected"),
    [
        (2000, 1, (2000, 125, 16)),
        (2000, 8, (2000, 125, 2)),
        (128, 4, (128, 128, 1)),
        (50, 2, (50, 50, 1)),
        *((500, devices, (512, 128, 4)) for devices in (8, 16, 32, 64)),
        (32, 64, (64, 64, 1)),
        (500, 3, (501, 167, 1)),
        (9000, 1, (5000, 125, 40)),
        (9000, 4, (5000, 125, 10)),
    ],
)
def test_make_batch_plan_for_each_device_count_divides_the_batch(batch_size, devices, expected):
    plan = make_batch_plan(
        Config(batch_size=batch_size).select(BatchConfig), 5001, 32, devices, small_microbatches=True
    )
    assert (plan.batch_size, plan.norm_group_size, plan.microbatch_count) == expected


@pytest.mark.parametrize(
    ("epochs", "side", "expected"), [(1, 32, [1]), (6, 32, [0.5, 0.5, 0.75, 0.75, 1, 1]), (3, 8, [1, 1, 1])]
)
def test_get_scale_for_any_epoch_count_spans_the_run_and_keeps_small_images(epochs, side, expected):
    plan = make_batch_plan(
        Config(scales="0.5,0.75,1", epochs=epochs).select(BatchConfig), 500, side, 1, small_microbatches=True
    )
    assert [plan.get_scale(epoch) for epoch in range(epochs)] == expected


@pytest.mark.parametrize(("mirror", "count"), [(True, 6), (False, 3)])
def test_list_tta_views_gives_half_the_weight_to_the_unshifted_image(mirror, count):
    views = ImagePreprocessor((6, 6), flip=mirror).list_tta_views()
    assert len(views) == count
    assert sum(views.values()) == 1
    assert sum(weight for view, weight in views.items() if view.shift == 0) == 0.5
