"""Runs a model over a split. Training, the attacks and prediction all come through here."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxls.data.dataset import Split
from jaxls.data.preprocessing import PLAIN_VIEW, Preprocessor, View
from jaxls.models.layers import Classifier, get_eval_graph
from jaxls.models.variables import ModelVariables
from jaxls.runtime.compute_policy import ComputePolicy
from jaxls.runtime.data_parallel import DEVICE_AXIS, CompiledFunction, DataParallel
from jaxls.smoothing.loss import cross_entropy

_CPU_BATCH_PIXELS = 50 * 32 * 32  # on each device
_MAX_DISPATCH_BATCHES = 16
_MAX_DISPATCH_PIXELS = 1 << 24
_MAX_RESIDENT_BYTES = 1 << 26  # of one split, on each device
_PROBED_CLASS_COUNT = 10

# (variables, inputs, labels, view, scale) -> arrays by name, with a row for each example
type _BatchFunction = Callable[[ModelVariables, Array, Array, View, float], dict[str, Array]]


class _DeviceBatches(NamedTuple):
    """The input of one dispatch."""

    inputs: Array  # (devices, batches, examples, ...), padded with zeros
    labels: Array
    batch_count: int
    example_count: int


class Evaluator:
    def __init__(
        self,
        model: Classifier,
        preprocessor: Preprocessor,
        parallel: DataParallel,
        policy: ComputePolicy,
        batch_size: int | None = None,
    ) -> None:
        """Only the structure of `model` is used; each call takes the variables. `batch_size` is for each device."""
        self.preprocessor = preprocessor
        self._graph, self._parallel, self._policy = get_eval_graph(model), parallel, policy
        pixel_count = preprocessor.position_count
        batch_size = batch_size or min(max(_CPU_BATCH_PIXELS // pixel_count, 8), 128) * (1 if parallel.on_cpu else 16)
        batch_count = min(max(_MAX_DISPATCH_PIXELS // (batch_size * pixel_count), 1), _MAX_DISPATCH_BATCHES)
        self._dispatch_shape = (batch_count if policy.use_loops else 1, len(parallel.devices), batch_size)
        self._compiled_functions: dict[Any, CompiledFunction] = {}
        self._resident_splits: weakref.WeakKeyDictionary[Split, list[_DeviceBatches]] = weakref.WeakKeyDictionary()

    def compute_logits(
        self, variables: ModelVariables, split: Split, view: View = PLAIN_VIEW, scale: float = 1
    ) -> np.ndarray:
        """Returns (N, K), whatever the batch size."""
        return self._run(self.eval_step, "logits", variables, split, view, scale)

    def compute_features(self, variables: ModelVariables, split: Split) -> np.ndarray:
        """Returns the (N, D) input of the head."""
        return self._run(self.eval_step, "features", variables, split, PLAIN_VIEW, 1)

    def compute_input_gradients(self, variables: ModelVariables, split: Split) -> np.ndarray:
        """Returns the gradient of each example's unsmoothed loss, shaped like its input, which must be floats."""
        return self._run(self._gradient_step, "gradients", variables, split, PLAIN_VIEW, 1)

    def compute_probe_logits(self, variables: ModelVariables, stored_shape: tuple[int, ...]) -> np.ndarray:
        """Returns a few logits of two fixed random images, which show whether a model computes what it once did."""
        images = np.random.RandomState(0).randint(64, 192, (2, *stored_shape)).astype(np.uint8)
        return self.compute_logits(variables, Split.from_arrays(images, np.zeros(2)))[:, :_PROBED_CLASS_COUNT]

    def compile_async(self, variables: ModelVariables, split: Split, scale: float) -> Future[Any]:
        """Starts to compile what `compute_logits` needs."""
        batches = next(iter(self._transfer_split(split)))
        function = self._get_compiled_function(self.eval_step, scale, batches)
        arguments = (variables, np.int32(batches.batch_count), PLAIN_VIEW)
        return function.compile_async(*arguments, inputs=batches.inputs, labels=batches.labels)

    def eval_step(
        self, variables: ModelVariables, inputs: Array, labels: Array, view: View, scale: float
    ) -> dict[str, Array]:
        """Returns the "logits" and "features" of one batch of stored inputs."""
        inputs = jax.vmap(self.preprocessor.apply_view, (0, None))(inputs, view)
        inputs = self.preprocessor.resize(variables.normalization.apply(inputs), scale)
        return variables.merge(self._graph).compute_outputs(inputs)._asdict()

    def _gradient_step(
        self, variables: ModelVariables, inputs: Array, labels: Array, view: View, scale: float
    ) -> dict[str, Array]:
        def compute_loss(inputs: Array) -> Array:
            return cross_entropy(
                self.eval_step(variables, inputs, labels, view, scale)["logits"], labels, reduction="sum"
            )

        return {"gradients": jax.grad(compute_loss)(inputs)}

    def _run(
        self, step: _BatchFunction, output_name: str, variables: ModelVariables, split: Split, view: View, scale: float
    ) -> np.ndarray:
        outputs = []
        for batches in self._transfer_split(split):
            function = self._get_compiled_function(step, scale, batches)
            results = function(
                variables, np.int32(batches.batch_count), view, inputs=batches.inputs, labels=batches.labels
            )
            outputs.append(np.asarray(results[output_name])[: batches.example_count])
        return np.concatenate(outputs)

    def _transfer_split(self, split: Split) -> Iterable[_DeviceBatches]:
        """Yields the input of each dispatch. A small split stays on the devices for as long as it exists."""
        if split in self._resident_splits:
            return self._resident_splits[split]
        capacity = math.prod(self._dispatch_shape)
        starts = range(0, split.size, capacity)
        transferred = (self._transfer_batches(split.select(slice(start, start + capacity))) for start in starts)
        if len(starts) * capacity * split.input_spec.nbytes > _MAX_RESIDENT_BYTES * len(self._parallel.devices):
            return transferred
        return self._resident_splits.setdefault(split, list(transferred))

    def _transfer_batches(self, split: Split) -> _DeviceBatches:
        """`split` must fit one dispatch."""
        max_batch_count, *batch_shape = self._dispatch_shape
        batch_count = math.ceil(split.size / math.prod(batch_shape))
        ids = np.resize(np.arange(split.size), (batch_count, *batch_shape)).swapaxes(0, 1)[self._parallel.local_indices]

        def pad_batches(rows: np.ndarray) -> np.ndarray:
            padded = np.zeros((len(rows), max_batch_count, *rows.shape[2:]), rows.dtype)
            padded[:, :batch_count] = rows
            return padded

        inputs, labels = self._parallel.shard((pad_batches(split.read_inputs(ids)), pad_batches(split.labels[ids])))
        return _DeviceBatches(inputs, labels, batch_count, split.size)

    def _get_compiled_function(self, step: _BatchFunction, scale: float, batches: _DeviceBatches) -> CompiledFunction:
        if (key := (step, scale, batches.inputs.dtype)) not in self._compiled_functions:
            self._compiled_functions[key] = self._parallel.compile(functools.partial(self._run_batches, step, scale))
        return self._compiled_functions[key]

    def _run_batches(
        self,
        step: _BatchFunction,
        scale: float,
        variables: ModelVariables,
        batch_count: Array,
        view: View,
        *,
        inputs: Array,
        labels: Array,
    ) -> dict[str, Array]:
        # Under `jit` it is traced once, for its shapes and for the loop, if `index` has the same type in both.
        run_batch = jax.jit(lambda index: step(variables, inputs[index], labels[index], view, scale))

        def store_batch(index: Any, results: Any) -> Any:
            return jax.tree.map(lambda rows, new: rows.at[index].set(new), results, run_batch(jnp.int32(index)))

        shapes = run_batch.eval_shape(batch_count)
        zeros = jax.tree.map(lambda shape: jnp.zeros((len(inputs), *shape.shape), shape.dtype), shapes)
        results = lax.all_gather(self._policy.run_loop(batch_count, store_batch, zeros), DEVICE_AXIS, axis=1)
        return jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[3:]), results)
