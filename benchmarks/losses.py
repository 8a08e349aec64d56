"""Benchmarks the forward and backward pass of each loss without a model, which isolates the methods' costs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import jaxls
from benchmarks import peers
from benchmarks.harness import BenchmarkCase, BenchmarkResult, get_peak_bytes, run_benchmark
from jaxls.smoothing.registry import METHODS

_NUM_EXAMPLES = 4096  # rows of the methods' per-example state


def time_cross_entropy(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the throughput of `jaxls.cross_entropy`, Optax and PyTorch for each shape of the logits."""
    shapes = [(256, 1000)] if quick else [(256, 10), (256, 1000), (256, 21_843), (8192, 32_000)]
    for batch_size, num_classes in shapes:
        cases = build_cross_entropy_cases(batch_size, num_classes)
        yield run_benchmark(f"cross_entropy, {batch_size:,} × {num_classes:,}", cases, "Optax", round_count=5)


def build_cross_entropy_cases(
    batch_size: int, num_classes: int, dtype: str = "float32", compile_peer: bool = False
) -> list[BenchmarkCase]:
    """Returns the jaxls, Optax and PyTorch cases for (batch_size, num_classes) logits of `dtype`.

    Every case computes in float32. `compile_peer` applies `torch.compile` to PyTorch's loss.
    """

    def compute_jaxls_loss(logits: Array, state: None, labels: Array) -> tuple[Array, None]:
        return jaxls.cross_entropy(logits, labels, 0.1), state

    def compute_optax_loss(logits: Array, state: None, labels: Array) -> tuple[Array, None]:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
        return optax.softmax_cross_entropy(logits.astype(np.float32), targets).mean(), state

    logits, labels = _make_logits_and_labels(batch_size, num_classes)
    device_logits = jax.device_put(logits).astype(dtype)
    return [
        build_loss_case("jaxls", compute_jaxls_loss, None, device_logits, labels),
        build_loss_case("Optax", compute_optax_loss, None, device_logits, labels),
        *peers.build_cross_entropy_cases(logits, labels, dtype, compile_peer),
    ]


def time_method_losses(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the throughput of every method's loss, including its state update, for each number of classes."""
    for num_classes in [100] if quick else [10, 100, 1000, 21_843]:
        logits, labels = _make_logits_and_labels(256, num_classes)
        cases = [_build_method_case(name, logits, labels) for name in METHODS]
        cases += peers.build_looped_ols_cases(logits, labels) if num_classes <= 1000 else []
        title = f"each method's loss, 256 × {num_classes:,}"
        yield run_benchmark(title, cases, "hard", round_count=5, min_seconds=0.05)


def _make_logits_and_labels(batch_size: int, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Every second label is the argmax of its logits; the others are random."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((batch_size, num_classes), np.float32)
    return logits, np.where(np.arange(batch_size) % 2, logits.argmax(-1), rng.integers(num_classes, size=batch_size))


def _build_method_case(name: str, logits: np.ndarray, labels: np.ndarray) -> BenchmarkCase:
    method, (batch_size, num_classes) = METHODS[name](), logits.shape

    def compute_loss(
        logits: Array, state: jaxls.State, labels: Array, keywords: dict[str, Array]
    ) -> tuple[Array, jaxls.State]:
        return method.loss(state, logits, labels, **keywords)

    state = method.init(num_classes, _NUM_EXAMPLES, 1, np.arange(1, num_classes + 1))
    keywords = {"ids": np.random.default_rng(0).permutation(_NUM_EXAMPLES)[:batch_size]}
    if name == "distillation":
        keywords["teacher_logits"] = np.roll(logits, 1, axis=0)
    return build_loss_case(name, compute_loss, state, logits, labels, keywords)


def build_loss_case(
    name: str, loss_fn: Callable[..., Any], state: Any, inputs: Any, labels: np.ndarray, *arguments: Any
) -> BenchmarkCase:
    """Returns a case that differentiates `loss_fn(inputs, state, labels, *arguments) -> (loss, state)` by `inputs`."""
    device_inputs, *device_arguments = jax.device_put((inputs, labels, *arguments))
    start_time = time.perf_counter()
    grad_fn = jax.jit(jax.value_and_grad(loss_fn, has_aux=True), donate_argnums=1)
    executable = grad_fn.lower(device_inputs, state, *device_arguments).compile()
    call_count = 1 if jax.default_backend() == "cpu" else 4  # blocking after every call would idle an accelerator

    def run() -> int:
        nonlocal state
        for _ in range(call_count):
            (_, state), gradients = executable(device_inputs, state, *device_arguments)
        jax.block_until_ready(gradients)
        return call_count * len(labels)

    return BenchmarkCase(name, run, time.perf_counter() - start_time, get_peak_bytes(executable))
