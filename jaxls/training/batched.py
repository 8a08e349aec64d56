"""Trains many small models on the same vectors at once: the ordinary step, under `vmap`.

Every model passes over all examples, and gives those that it holds out no weight. So one program serves every rate,
strength, seed and fold, and a model takes the same steps as the run that finally trains on everything.
"""

import functools
import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxls.data.dataset import Split
from jaxls.data.preprocessing import PLAIN_VIEW, Normalization
from jaxls.data.sampler import BatchSampler, EpochData
from jaxls.models.variables import ModelVariables
from jaxls.runtime.data_parallel import CompiledFunction
from jaxls.smoothing.loss import cross_entropy
from jaxls.tracking.tracker import EpochRecord
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.methods import create_method_state
from jaxls.training.network import VectorNetwork
from jaxls.training.state import MetricSums, TrainState, create_train_state
from jaxls.training.step import Supervision
from jaxls.training.step_factory import Hyperparameters
from jaxls.training.supervision import compute_class_weights

_WATCHED_EXAMPLES = 256  # for the learning curves
# The parameters of the models under one `vmap`. On a CPU, they and their optimizer state fit a core's cache.
_MAX_CPU_PARAMETERS, _MAX_ACCELERATOR_PARAMETERS = 1 << 15, 1 << 24
_MAX_CPU_MODELS, _MAX_ACCELERATOR_MODELS = 5, 64
_MAX_METHOD_STATE_SIZE = 1 << 28
_PENDING_GROUPS_PER_THREAD = 2
_MAX_CACHED_ORDERS = 256


class Holdout:
    """The examples that a model does not train on.

    Args:
        network: The network, whose training split is the pool.
        is_held_out: (N,) over the pool.
        watched: The split on which the learning curves are measured.
    """

    def __init__(self, network: VectorNetwork, is_held_out: np.ndarray, watched: Split) -> None:
        pool, num_classes = network.dataset.train, len(network.dataset.class_names)
        self.train = pool.select(~is_held_out)
        self.labels = np.where(is_held_out, 0, pool.labels)  # so that no method can read a held-out label
        self.example_weights = (~is_held_out).astype(np.float32)
        self.class_counts = np.bincount(self.train.labels, minlength=num_classes)
        self.normalization: Normalization = network.fit_normalization(self.train)
        sample = watched.stratified_split(_WATCHED_EXAMPLES)[0]
        self.watched = sample.select(np.resize(np.arange(sample.size), _WATCHED_EXAMPLES))


class TrainingRequest(NamedTuple):
    steps: CompiledSteps  # with the model's hyperparameters
    holdout: Holdout
    seed: int


class BatchedResult(NamedTuple):
    variables: ModelVariables | None  # `None` if it diverged
    method_state: Any
    history: list[EpochRecord]
    seconds: float  # its share of the time of its group


class _ModelInputs(NamedTuple):
    hyperparameters: Hyperparameters
    supervision: Supervision
    labels: Any  # (N,)
    watched_inputs: Any
    watched_labels: Any


class BatchedTrainer:
    """Trains models of `network`, which is on one device. `class_weights` is the flag's value."""

    def __init__(self, network: VectorNetwork, sampler: BatchSampler, class_weights: str) -> None:
        self._network, self._class_weights, self._parallel = network, class_weights, network.parallel
        self._inputs = self._parallel.replicate(network.dataset.train.read_inputs())
        shuffle_ids = jax.jit(sampler.shuffle_ids)
        self._get_order = functools.lru_cache(_MAX_CACHED_ORDERS)(
            lambda seed, epoch: np.asarray(shuffle_ids(np.uint32(seed), np.int32(epoch)))
        )
        self._programs: dict[str, CompiledFunction] = {}
        self._create_variables = functools.lru_cache(8)(lambda seed: jax.device_get(network.create_variables(seed)))
        # XLA does not spread such small operations over the cores, so each core runs its own group of models.
        self._thread_count = (os.process_cpu_count() or 1) if self._parallel.on_cpu else 1

    def train(self, requests: Sequence[TrainingRequest]) -> Iterator[tuple[int, BatchedResult]]:
        """Yields the index and the result of each request, in some order."""
        indices_by_spec = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_spec[request.steps.factory.spec].append(index)
        groups = [
            group
            for indices in indices_by_spec.values()
            for group in itertools.batched(indices, self._select_group_size(requests[indices[0]]), strict=False)
        ]
        for indices in indices_by_spec.values():  # so that the methods compile at the same time
            self._get_program(requests[indices[0]])
        should_stop = threading.Event()
        with ThreadPoolExecutor(self._thread_count) as threads:
            try:
                pending: list[tuple[tuple[int, ...], Any]] = []
                for position, group in enumerate(groups, 1):
                    members = [requests[index] for index in group]
                    pending.append((group, threads.submit(self._train_group, members, should_stop)))
                    max_pending = _PENDING_GROUPS_PER_THREAD * self._thread_count if position < len(groups) else 0
                    while len(pending) > max_pending:
                        finished_group, future = pending.pop(0)
                        yield from zip(finished_group, future.result(), strict=True)
            finally:
                should_stop.set()

    def _select_group_size(self, request: TrainingRequest) -> int:
        on_cpu, dataset = self._parallel.on_cpu, self._network.dataset
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self._create_variables(request.seed).params))
        sizes = (
            _MAX_CPU_MODELS if on_cpu else _MAX_ACCELERATOR_MODELS,
            (_MAX_CPU_PARAMETERS if on_cpu else _MAX_ACCELERATOR_PARAMETERS) // parameter_count,
            _MAX_METHOD_STATE_SIZE // (dataset.train.size * len(dataset.class_names)),
        )
        return max(1, min(sizes))

    def _get_program(self, request: TrainingRequest) -> CompiledFunction:
        if (spec := request.steps.factory.spec) not in self._programs:
            program = self._parallel.compile(functools.partial(_train_epoch, request.steps), donate_state=True)
            states, inputs = self._stack_group([request])
            program.compile_async(states, inputs, inputs.labels, self._inputs)
            self._programs[spec] = program
        return self._programs[spec]

    def _stack_group(self, requests: Sequence[TrainingRequest]) -> tuple[TrainState, _ModelInputs]:
        """Returns the initial states and the inputs, with a leading axis that is padded to the group size."""
        members = list(map(self._create_member, requests))
        members += members[-1:] * (self._select_group_size(requests[0]) - len(members))
        return self._parallel.replicate(jax.tree.map(lambda *leaves: np.stack(leaves), *members))

    def _create_member(self, request: TrainingRequest) -> tuple[TrainState, _ModelInputs]:
        steps, holdout, seed = request
        variables = self._create_variables(seed)._replace(normalization=holdout.normalization)
        method = steps.factory.create_method(steps.hyperparameters)
        method_state = create_method_state(method, holdout.class_counts, steps.plan)
        opt_state, has_averages = steps.init_optimizer(variables.params), steps.factory.ema_decay > 0
        state = create_train_state(seed, variables, opt_state, method_state, train_size=0, has_averages=has_averages)
        class_weights = compute_class_weights(self._class_weights, holdout.class_counts)
        supervision, watched = Supervision(class_weights, holdout.example_weights), holdout.watched
        return state, _ModelInputs(
            steps.hyperparameters, supervision, holdout.labels, watched.read_inputs(), watched.labels
        )

    def _train_group(self, requests: Sequence[TrainingRequest], should_stop: threading.Event) -> list[BatchedResult]:
        steps, program = requests[0].steps, self._get_program(requests[0])
        states, inputs = self._stack_group(requests)
        seeds = [request.seed for request in requests]
        seeds += seeds[-1:] * (len(inputs.labels) - len(seeds))
        program.compile_async(states).result()
        start_time, records = time.perf_counter(), []
        for epoch in range(steps.plan.epochs):
            if should_stop.is_set():
                return []
            orders = np.stack([self._get_order(seed, epoch) for seed in seeds])
            states, record = program(states, inputs, orders, self._inputs)
            records.append(jax.device_get(record))
        states, seconds = jax.device_get(states), (time.perf_counter() - start_time) / len(requests)

        def extract_model(index: int) -> BatchedResult:
            state = jax.tree.map(lambda leaf: leaf[index], states)
            is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.eval_variables))
            history = [
                {"epoch": epoch} | {key: float(values[index]) for key, values in record.items()}
                for epoch, record in enumerate(records, 1)
            ]
            variables = state.eval_variables if is_finite and state.finite_step_count == state.step else None
            return BatchedResult(variables, state.method_state, history, seconds)

        return list(map(extract_model, range(len(requests))))


def _train_epoch(
    steps: CompiledSteps, states: TrainState, inputs: _ModelInputs, orders: Array, examples: Array
) -> tuple[TrainState, dict[str, Array]]:
    """All arguments but the (N, D) `examples` have a leading axis of models."""
    step_count = steps.plan.full_epoch_steps

    def train_model(state: TrainState, inputs: _ModelInputs, order: Array) -> tuple[TrainState, dict[str, Array]]:
        data = EpochData(state.step // step_count, state.step, order, inputs.labels, examples)
        values = inputs.hyperparameters
        state = steps.trace_steps(1, state, data, step_count, values, inputs.supervision, streamed_inputs=None)
        labels, evaluator = inputs.watched_labels, steps.network.evaluator
        logits = evaluator.eval_step(state.eval_variables, inputs.watched_inputs, labels, PLAIN_VIEW, 1)["logits"]
        record = {f"train_{name}": total / step_count for name, total in state.metric_sums._asdict().items()}
        record |= {"test_nll": cross_entropy(logits, labels), "test_accuracy": jnp.mean(logits.argmax(1) == labels)}
        method_state = steps.factory.create_method(values).end_epoch(state.method_state)
        return state._replace(method_state=method_state, metric_sums=MetricSums()), record

    return jax.vmap(train_model)(states, inputs, orders)
