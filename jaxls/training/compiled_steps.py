"""The compiled functions that train one network with one method. They serve every seed, rate and strength."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxls.data.loader import DataChunk
from jaxls.data.sampler import BatchSampler, EpochData
from jaxls.runtime.rng import RandomStream, make_stream_key
from jaxls.smoothing.method import State
from jaxls.training.methods import count_classes, create_method_state
from jaxls.training.network import Network
from jaxls.training.state import TrainState, create_train_state
from jaxls.training.step import Supervision
from jaxls.training.step_factory import Hyperparameters, StepFactory

# For a method without a soft-label matrix, the targets of this many training examples are averaged by class.
_SOFT_LABEL_EXAMPLES = 2000


class CompiledSteps:
    def __init__(
        self,
        network: Network,
        sampler: BatchSampler,
        factory: StepFactory,
        hyperparameters: Hyperparameters,
        supervision: Supervision,
    ) -> None:
        self.network, self.plan, self.parallel = network, sampler.plan, network.parallel
        self.sampler, self.factory = sampler, factory
        self.hyperparameters, self.supervision = hyperparameters, self.parallel.replicate(supervision)
        self.init_optimizer = jax.jit(factory.create_optimizer(hyperparameters).init)
        compile_function = self.parallel.compile
        self._steps_by_scale = {
            scale: compile_function(functools.partial(self.trace_steps, scale), donate_state=True)
            for scale in map(self.plan.get_scale, range(self.plan.epochs))
        }
        self._end_period = compile_function(
            lambda state, values: factory.create_method(values).end_epoch(state), donate_state=True
        )
        self._get_soft_labels = compile_function(lambda state, values: factory.create_method(values).soft_labels(state))
        self._compute_mean_targets = compile_function(functools.partial(_compute_mean_targets, factory))
        size = self.plan.train_size
        self._sample_ids = np.linspace(0, size - 1, min(size, _SOFT_LABEL_EXAMPLES)).astype(np.int32)

    def with_hyperparameters(self, hyperparameters: Hyperparameters) -> CompiledSteps:
        """Returns a copy that shares the compiled functions."""
        steps = copy.copy(self)
        steps.hyperparameters = hyperparameters
        return steps

    def create_state(self, seed: int) -> TrainState:
        """Returns the initial state, not yet replicated."""
        variables = self.network.create_variables(seed)
        return create_train_state(
            seed,
            variables,
            self.init_optimizer(variables.params),
            self.create_method_state(),
            self.plan.train_size,
            has_averages=self.factory.ema_decay > 0,
            is_pruned=self.plan.is_pruned,
        )

    def create_method_state(self) -> State:
        method = self.factory.create_method(self.hyperparameters)
        return create_method_state(method, count_classes(self.network.dataset), self.plan)

    def trace_steps(
        self,
        scale: float,
        state: TrainState,
        data: EpochData,
        step_count: Array | int,
        hyperparameters: Hyperparameters,
        supervision: Supervision,
        *,
        streamed_inputs: Array | None,
    ) -> TrainState:
        """Takes `step_count` steps on one device, within one chunk of the data and with no return to the host."""
        if data.weights is not None:
            supervision = supervision._replace(example_weights=data.weights)
        train_step = self.factory.create_step(hyperparameters, supervision)

        def run_step(_: Any, state: TrainState) -> TrainState:
            batch = self.sampler.sample_batch(
                state.step, state.seed, state.variables.normalization, data, streamed_inputs, scale
            )
            return train_step(state, batch)

        return self.network.policy.run_loop(step_count, run_step, state)

    def run_steps(self, state: TrainState, chunk: DataChunk, step_count: int, scale: float) -> TrainState:
        """`state` is donated."""
        arguments = (chunk.epoch_data, np.int32(step_count), self.hyperparameters, self.supervision)
        return self._steps_by_scale[scale](state, *arguments, streamed_inputs=chunk.streamed_inputs)

    def compile_steps_async(self, state: TrainState, chunk: DataChunk, scale: float) -> Any:
        """Returns a future of the executable behind `run_steps`."""
        arguments = (chunk.epoch_data, np.int32(0), self.hyperparameters, self.supervision)
        return self._steps_by_scale[scale].compile_async(state, *arguments, streamed_inputs=chunk.streamed_inputs)

    def compile_all(self, state: TrainState, chunk: DataChunk) -> Iterator[None]:
        """Compiles every function that the run will call, in parallel. It yields where the caller may stop."""
        futures, dataset = [], self.network.dataset
        for scale in self._steps_by_scale:
            yield
            futures.append(self.compile_steps_async(state, chunk, scale))
        futures += [
            self.network.evaluator.compile_async(state.variables, dataset.test, scale) for scale in self._steps_by_scale
        ]
        futures.append(self._end_period.compile_async(state.method_state, self.hyperparameters))
        if self.get_soft_labels(state) is None:
            logits = np.zeros((len(self._sample_ids), len(dataset.class_names)), np.float32)
            arguments = (logits, self._sample_ids, self._sample_ids, self.hyperparameters, self.supervision)
            futures.append(self._compute_mean_targets.compile_async(state, *arguments))
        for future in futures:
            yield
            self.parallel.wait_for_compilation(future)

    def end_period(self, state: TrainState) -> TrainState:
        return state._replace(method_state=self._end_period(state.method_state, self.hyperparameters))

    def get_soft_labels(self, state: TrainState) -> np.ndarray | None:
        """Returns the method's own (K, K) soft labels, if it has any."""
        return jax.device_get(self._get_soft_labels(state.method_state, self.hyperparameters))

    def compute_mean_targets(self, state: TrainState) -> np.ndarray:
        """Returns (K, K): the mean target of each class."""
        sample = self.network.dataset.train.select(self._sample_ids)
        logits = self.network.evaluator.compute_logits(state.eval_variables, sample)
        arguments = (logits, sample.labels, self._sample_ids, self.hyperparameters, self.supervision)
        return np.asarray(self._compute_mean_targets(state, *arguments))


def _compute_mean_targets(
    factory: StepFactory,
    state: TrainState,
    logits: Array,
    labels: Array,
    ids: Array,
    hyperparameters: Hyperparameters,
    supervision: Supervision,
) -> Array:
    method, key = factory.create_method(hyperparameters), make_stream_key(state.seed, RandomStream.SMOOTHING)
    extras = Supervision(teacher_logits=supervision.teacher_logits).get_arguments(ids, labels)
    targets = method.targets(state.method_state, labels, logits=logits, ids=ids, key=key, step=state.step, **extras)
    sums = jax.ops.segment_sum(targets, labels, logits.shape[1])
    return sums / jnp.maximum(jnp.bincount(labels, length=len(sums)), 1).astype(sums.dtype)[:, None]
