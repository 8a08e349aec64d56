"""Compiles for the H100 in h100.txtpb with XLA's GPU compiler, which needs `jax[cuda13]` but no GPU."""

import functools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import xxhash
from jax.experimental import topologies

from benchmarks.harness import get_peak_bytes

_TARGET_CONFIG = Path(__file__).with_name("h100.txtpb").read_text(encoding="utf-8")
_KERNEL_PATTERN = re.compile(r' fusion\(.*?kind=(\w+)| custom-call\(.*?custom_call_target="(.*?)"')
_EXECUTABLES: dict[str, Any] = {}  # by the hash of the lowered program
# By default, JAX's allocator takes three quarters of a card's memory.
MEMORY_LIMIT_BYTES = int(re.findall(r"device_memory_size: (\d+)", _TARGET_CONFIG)[0]) * 3 // 4


class GpuProgram(NamedTuple):
    """A compiled program, which cannot run.

    Attributes:
        name: The name of its function.
        trace_seconds: The CPU time to trace and lower it.
        compile_seconds: The CPU time of all of the compiler's threads and subprocesses.
        hlo_text: The optimized HLO.
        argument_bytes: The size of its arguments on one device.
        peak_bytes: What one call allocates on one device, in addition to the arguments.
        outputs: The shapes of its results.
    """

    name: str
    trace_seconds: float
    compile_seconds: float
    hlo_text: str
    argument_bytes: int
    peak_bytes: int
    outputs: Any

    def list_kernels(self) -> list[str]:
        """Returns the kind of each fusion and the target of each library call. A loop's body counts once."""
        return ["".join(groups) for groups in _KERNEL_PATTERN.findall(self.hlo_text)]


@functools.cache
def get_gpu_devices(device_count: int = 1) -> list[Any]:
    """Returns the compile-only devices of one host. Raises `RuntimeError` if JAX's CUDA plugin is not installed."""
    try:
        topology = topologies.get_topology_desc(
            "gpu", "cuda", target_config=_TARGET_CONFIG, topology=f"1x1x{device_count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise RuntimeError(f"compiling for a GPU requires the extra `cuda` and JAX_PLATFORMS=cpu: {error}") from error
    return topology.devices


def make_abstract(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Returns the shape and dtype of each array in `tree`, with `sharding`."""

    def make_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
        array_type = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            array_type.shape, array_type.dtype, sharding=sharding, weak_type=array_type.weak_type
        )

    return jax.tree.map(make_leaf, tree)


def compile_program(name: str, jitted: Any, *arguments: Any, options: dict[str, Any] | None = None) -> GpuProgram:
    """Compiles `jitted` for `arguments`, which are abstract arrays on `get_gpu_devices`, with compiler `options`.

    A process compiles identical programs once.
    """
    start_time = _get_cpu_seconds()
    lowered = jitted.lower(*arguments)
    lowered_time = _get_cpu_seconds()
    key = xxhash.xxh3_128_hexdigest(f"{options} {lowered.as_text()}".encode())
    executable = _EXECUTABLES[key] = _EXECUTABLES.get(key) or lowered.compile(options)
    return GpuProgram(
        name,
        trace_seconds=lowered_time - start_time,
        compile_seconds=_get_cpu_seconds() - lowered_time,
        hlo_text=executable.as_text(),
        argument_bytes=executable.memory_analysis().argument_size_in_bytes,
        peak_bytes=get_peak_bytes(executable),
        outputs=lowered.out_info,
    )


def _get_cpu_seconds() -> float:
    """Includes finished subprocesses, because XLA may run `ptxas` in one."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
