"""Builds a `Trainer` for compile-only GPUs. Its arrays stay on the host, and its programs compile but do not run."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.gpu_target import MEMORY_LIMIT_BYTES, GpuProgram, compile_program, get_gpu_devices, make_abstract
from jaxls.config import Config
from jaxls.data.dataset import Dataset
from jaxls.data.loader import DataChunk
from jaxls.runtime.data_parallel import DEVICE_AXIS, CompiledFunction, DataParallel
from jaxls.smoothing.memory import count_bytes
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.state import TrainState
from jaxls.training.trainer import Trainer


class _Device:
    """A compile-only device that reports its memory limit, by which the loader decides whether to stream."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def memory_stats(self) -> dict[str, int]:
        return {"bytes_limit": MEMORY_LIMIT_BYTES}


class CompileOnlyParallel(DataParallel):
    """Records the programs that a run compiles and the bytes that it transfers.

    Attributes:
        programs: Every program compiled so far, in order.
        transferred_bytes: The size on one device of all arrays that were replicated or sharded.
    """

    def __init__(self, devices: Sequence[Any], *arguments: Any) -> None:
        super().__init__(devices, *arguments)
        self.devices = list(map(_Device, devices))
        self.programs: list[GpuProgram] = []
        self.transferred_bytes = 0

    def replicate[Tree](self, tree: Tree) -> Tree:
        tree = jax.tree.map(np.asarray, tree)
        self.transferred_bytes += count_bytes(tree)
        return tree

    def shard(self, tree: Any) -> Any:
        self.transferred_bytes += count_bytes(tree) // len(self.devices)
        return tree

    def compile(self, function: Callable[..., Any], **options: Any) -> CompiledFunction:
        with mock.patch.object(self, "devices", list(self._mesh.devices)):  # `pmap` requires JAX's own devices
            mapped = super().compile(function, **options)._mapped
        return _CompileOnlyFunction(mapped, self, _format_name(function))


class _CompileOnlyFunction(CompiledFunction):
    """Compiles in the calling thread, so that each program has its own CPU time. A call returns zeros."""

    def __init__(self, mapped: Any, parallel: CompileOnlyParallel, name: str) -> None:
        super().__init__(mapped, parallel)
        self._name = name

    def compile_async(self, state: Any, *arguments: Any, **shards: Any) -> Future[Any]:
        if self._future is None:
            parallel = self._parallel
            shapes = (
                make_abstract((self._placeholder, shards), NamedSharding(parallel._mesh, PartitionSpec(DEVICE_AXIS))),
                *make_abstract((state, arguments), NamedSharding(parallel._mesh, PartitionSpec())),
            )
            program = compile_program(self._name, self._mapped, *shapes, options=parallel.compiler_options)
            parallel.programs.append(program)
            self._future = Future()
            self._future.set_result(program)
        return self._future

    def __call__(self, state: Any, *arguments: Any, **shards: Any) -> Any:
        program = self.compile_async(state, *arguments, **shards).result()
        return jax.tree.map(lambda output: np.zeros(output.shape, output.dtype), program.outputs)


def create_trainer(config: Config, dataset: Dataset, device_count: int = 1, **options: Any) -> Trainer:
    """Returns the trainer of a host with `device_count` GPUs. Its `parallel` is a `CompileOnlyParallel`."""
    with mock.patch("jaxls.training.trainer.DataParallel", CompileOnlyParallel):
        return Trainer(config, dataset, get_gpu_devices(device_count), **options)


def prepare_run(trainer: Trainer, config: Config) -> tuple[CompiledSteps, TrainState, DataChunk]:
    """Returns the steps of `config`'s method, and the state and the chunk with which its run begins."""
    steps = trainer.get_steps(config.smoothing)
    state = trainer.parallel.replicate(steps.create_state(config.seed))
    return steps, state, next(trainer.loader.iterate_chunks(config.seed, 0, state.pruning))


def compile_run(trainer: Trainer, config: Config) -> list[GpuProgram]:
    """Compiles what the training loop of `config` would, and returns all of the programs of `trainer`."""
    steps, state, chunk = prepare_run(trainer, config)
    list(steps.compile_all(state, chunk))
    return trainer.parallel.programs


def _format_name(function: Callable[..., Any]) -> str:
    """Returns the name of `function`, followed by the functions and numbers that are bound to it, such as a scale."""
    if not isinstance(function, functools.partial):
        return function.__name__
    labels = [
        getattr(value, "__name__", None) or (isinstance(value, int | float) and f"{value:g}") for value in function.args
    ]
    return f"{_format_name(function.func)}({', '.join(filter(None, labels))})"
