"""Benchmarks the smoothed loss of a large output layer, with the gradients of its hidden states and kernel."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxls
from benchmarks import peers
from benchmarks.harness import BenchmarkCase, BenchmarkResult, run_benchmark
from benchmarks.losses import build_loss_case

_DENSE_NAME = "jaxls, dense"


def time_linear_cross_entropy(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the throughput of `linear_cross_entropy`, of `cross_entropy` on all logits, and of PyTorch."""
    row_count, width, num_classes = (512, 32, 1000) if quick else (4096, 512, 50_304)
    cases = build_linear_cross_entropy_cases(row_count, width, num_classes, compile_peer=not quick)
    title = f"linear_cross_entropy, {row_count:,} × {width:,} × {num_classes:,}"
    yield run_benchmark(title, cases, _DENSE_NAME, round_count=3)


def build_linear_cross_entropy_cases(
    row_count: int,
    width: int,
    num_classes: int,
    dtype: str = "float32",
    compile_peer: bool = False,
    chunk_sizes: Sequence[int] = (),
) -> list[BenchmarkCase]:
    """Returns the chunked, dense and PyTorch cases for (row_count, width) hidden states and a kernel of `dtype`.

    Every case computes the softmax in float32. `compile_peer` adds PyTorch's compiled loss as the last case, and
    `chunk_sizes` adds cases beside that of the default chunk size.
    """

    def compute_chunked_loss(
        inputs: tuple[Array, Array], state: None, labels: Array, chunk_size: int | None = None
    ) -> tuple[Array, None]:
        return jaxls.linear_cross_entropy(*inputs, labels, 0.1, chunk_size=chunk_size), state

    def compute_dense_loss(inputs: tuple[Array, Array], state: None, labels: Array) -> tuple[Array, None]:
        return jaxls.cross_entropy(jnp.matmul(*inputs), labels, 0.1), state

    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((row_count, width), np.float32)
    kernel = rng.standard_normal((width, num_classes), np.float32) / width**0.5
    labels = rng.integers(num_classes, size=row_count)
    loss_fns = {
        "jaxls, chunked": compute_chunked_loss,
        **{
            f"jaxls, chunks of {size:,}": functools.partial(compute_chunked_loss, chunk_size=size)
            for size in chunk_sizes
        },
        _DENSE_NAME: compute_dense_loss,
    }
    inputs = tuple(jax.device_put(values).astype(dtype) for values in (hidden, kernel))
    cases = [build_loss_case(name, loss_fn, None, inputs, labels) for name, loss_fn in loss_fns.items()]
    if peers.HAS_PYTORCH:
        from benchmarks.torch_linear_losses import build_cases

        cases += build_cases(hidden, kernel, labels, dtype, compile_peer)
    return cases
