"""What suits the devices: the convolution backend, the precision, and whether programs may contain loops."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxls.kernels.backend import MATMUL_BACKEND, ONEDNN_BACKEND, XLA_BACKEND, XLA_CPU_BACKEND, ConvBackend

_CPU_INFO_PATH = Path("/proc/cpuinfo")


class ComputePolicy(NamedTuple):
    backend: ConvBackend
    dtype: Any  # of the activations
    # Inside a loop, a CPU runs XLA's own convolutions with a naive kernel that is many times slower.
    use_loops: bool

    def run_loop[Carry](self, count: Any, body: Callable[[Any, Carry], Carry], initial: Carry) -> Carry:
        """`lax.fori_loop` from 0 to `count`, which must be 1 without `use_loops`."""
        return lax.fori_loop(0, count, body, initial) if self.use_loops else body(0, initial)


def select_compute_policy(precision: str, *, on_cpu: bool, uses_backend: bool) -> ComputePolicy:
    """`precision` is the flag's value. `uses_backend` says whether the model convolves through a `ConvBackend`."""
    if not on_cpu:
        return ComputePolicy(XLA_BACKEND, jnp.float32 if precision == "float32" else jnp.bfloat16, use_loops=True)
    dtype = jnp.bfloat16 if precision == "bfloat16" else jnp.float32
    if not uses_backend:
        return ComputePolicy(XLA_CPU_BACKEND, dtype, use_loops=False)
    if precision != "float32" and _has_fast_bfloat16():
        return ComputePolicy(ONEDNN_BACKEND, jnp.bfloat16, use_loops=True)
    return ComputePolicy(MATMUL_BACKEND, dtype, use_loops=True)


def _has_fast_bfloat16() -> bool:
    return _CPU_INFO_PATH.exists() and "avx512_bf16" in _CPU_INFO_PATH.read_text()
