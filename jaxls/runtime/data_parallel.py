"""Maps a function that is written for one device over many, on one host or several."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxls.runtime.idle_imports import import_until

DEVICE_AXIS = "devices"
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # XLA leaves half of an AVX-512 register unused unless asked
    "gpu": {},  # benchmarks/accelerator.py times the candidates
}
_CACHE_READ_SECONDS = 0.5  # a program that takes longer is being compiled
_COMPILER_THREADS = ThreadPoolExecutor(os.process_cpu_count())


class DataParallel:
    def __init__(
        self, devices: Sequence[Any], strategy: str = "pmap", compiler_options: dict[str, Any] | None = None
    ) -> None:
        """`strategy` is "pmap" or "shard_map". `compiler_options` add to those of the platform."""
        self.devices = list(devices)
        self.on_cpu = self.devices[0].platform == "cpu"
        # Of this host's devices along the axis.
        self.local_indices = [index for index, each in enumerate(devices) if each.process_index == jax.process_index()]
        self.spans_hosts = len(self.local_indices) < len(self.devices)
        self.compiler_options = COMPILER_OPTIONS.get(self.devices[0].platform, {}) | (compiler_options or {})
        self.compile_seconds = 0.0  # that the caller has spent tracing, or waiting for the compiler
        self._uses_pmap = strategy == "pmap" and not self.spans_hosts
        self._mesh = Mesh(np.array(self.devices), (DEVICE_AXIS,))

    def replicate[Tree](self, tree: Tree) -> Tree:
        """Copies each array of `tree` to every device."""
        sharding = NamedSharding(self._mesh, PartitionSpec())
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree)

    def shard(self, tree: Any) -> Any:
        """Gives each of this host's devices one row of each (local devices, ...) array of `tree`."""
        sharding = NamedSharding(self._mesh, PartitionSpec(DEVICE_AXIS))
        return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, leaf), tree)

    def compile(self, function: Callable[..., Any], *, donate_state: bool = False) -> CompiledFunction:
        """Maps `function(state, *arguments, **shards)`, and compiles it on first use.

        Positional arguments are replicated. Keyword arguments come from `shard`, and each device gets its row. Every
        device must return the same result, so state has no device axis and is the same in a checkpoint as in the step.
        """

        def call(shards: Any, state: Any, arguments: Any) -> Any:
            return function(state, *arguments, **shards[1])

        donated = (1,) if donate_state else ()
        if self._uses_pmap:
            pmap = functools.partial(jax.pmap, axis_name=DEVICE_AXIS, in_axes=(0, None, None), out_axes=None)
            return CompiledFunction(pmap(call, devices=self.devices, donate_argnums=donated), self)

        def call_with_rows(shards: Any, state: Any, arguments: Any) -> Any:
            return call(jax.tree.map(lambda rows: rows[0], shards), state, arguments)

        specs = (PartitionSpec(DEVICE_AXIS), PartitionSpec(), PartitionSpec())
        mapped = jax.shard_map(call_with_rows, mesh=self._mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
        return CompiledFunction(jax.jit(mapped, donate_argnums=donated), self)

    def wait_for_compilation(self, future: Future[Any]) -> Any:
        with contextlib.nullcontext() if future.done() else self.count_compile_time():
            futures.wait([future], _CACHE_READ_SECONDS)
            import_until(future.done)
            return future.result()

    @contextlib.contextmanager
    def count_compile_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start_time


class CompiledFunction:
    """Compiles once. Arguments of other shapes are then an error, and never a second compilation."""

    def __init__(self, mapped: Any, parallel: DataParallel) -> None:
        self._mapped, self._parallel = mapped, parallel
        self._future: Future[Any] | None = None
        # pmap takes the device count from a mapped argument, so there must always be one.
        self._placeholder = parallel.shard(np.zeros(len(parallel.local_indices), np.int32))

    def compile_async(self, state: Any, *arguments: Any, **shards: Any) -> Future[Any]:
        """Traces now and compiles in a thread, so that several functions can compile at once."""
        if self._future is None:
            with self._parallel.count_compile_time():
                lowered = self._mapped.lower((self._placeholder, shards), state, arguments)
            self._future = _COMPILER_THREADS.submit(lowered.compile, self._parallel.compiler_options)
        return self._future

    def __call__(self, state: Any, *arguments: Any, **shards: Any) -> Any:
        executable = self._parallel.wait_for_compilation(self.compile_async(state, *arguments, **shards))
        return executable((self._placeholder, shards), state, arguments)
