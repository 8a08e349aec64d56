"""Builds the PyTorch benchmark cases, with the fastest known settings."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from benchmarks.harness import BenchmarkCase
from benchmarks.speedrun import HAS_BFLOAT16, disable_malloc_trim
from benchmarks.torch_models import MODELS
from jaxls.config import Config
from jaxls.data.dataset import Dataset

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# "reduce-overhead" enables CUDA graphs, without which Python's dispatch overhead limits a GPU.
_COMPILE_MODE = "reduce-overhead" if DEVICE.type == "cuda" else "default"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")


def build_cross_entropy_cases(
    logits: np.ndarray, labels: np.ndarray, dtype: str, compiled: bool
) -> list[BenchmarkCase]:
    """Returns one case: smoothed cross-entropy and its gradient, for (N, K) `logits` in `dtype` and (N,) `labels`."""
    device_logits = torch.from_numpy(logits).to(DEVICE).to(getattr(torch, dtype), copy=True).requires_grad_()
    device_labels = torch.tensor(labels, device=DEVICE)
    call_count = 4 if DEVICE.type == "cuda" else 1

    def compute_loss(logits: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits.float(), device_labels, label_smoothing=0.1)

    # CUDA graphs are off here, because they would copy the logits into a static buffer.
    loss_fn = torch.compile(compute_loss) if compiled else compute_loss

    def run() -> None:
        for _ in range(call_count):
            torch.autograd.grad(loss_fn(device_logits), device_logits)

    return [build_case("PyTorch, compiled" if compiled else "PyTorch", run, call_count * len(labels))]


def build_looped_ols_cases(logits: np.ndarray, labels: np.ndarray) -> list[BenchmarkCase]:
    """Returns one case: OLS as its authors published it, with a Python loop over (N, K) `logits` and (N,) `labels`."""
    device_logits = torch.tensor(logits, device=DEVICE, requires_grad=True)
    device_labels = torch.tensor(labels, device=DEVICE)
    num_classes = logits.shape[1]
    soft_labels = torch.full((num_classes, num_classes), 1 / num_classes, device=DEVICE)
    prob_sums = torch.zeros(num_classes, num_classes, device=DEVICE)
    correct_counts = torch.zeros(num_classes, device=DEVICE)

    def run() -> None:
        probs, targets = device_logits.detach().softmax(-1), torch.empty_like(device_logits)
        for index, (label, prediction) in enumerate(zip(device_labels, probs.argmax(-1), strict=True)):
            targets[index] = soft_labels[label]
            if prediction == label:
                prob_sums[label] += probs[index]
                correct_counts[label] += 1
        loss = functional.cross_entropy(device_logits, device_labels) + functional.cross_entropy(device_logits, targets)
        torch.autograd.grad(loss / 2, device_logits)

    return [build_case("ols, looped in PyTorch", run, len(labels))]


def build_train_cases(config: Config, dataset: Dataset, quick: bool) -> list[BenchmarkCase]:
    """Returns a training case per precision, eager and compiled. Each reuses one batch, so it has no input pipeline."""
    return [_build_train_case(config, dataset, mode) for mode in _prepare_execution_modes(quick)]


def build_compiled_train_cases(config: Config, dataset: Dataset) -> list[BenchmarkCase]:
    """Returns one training case, in the fastest mode on a GPU: bfloat16, compiled, with CUDA graphs."""
    return [_build_train_case(config, dataset, _ExecutionMode("bfloat16", compiled=True))]


def build_eval_cases(config: Config, dataset: Dataset, quick: bool) -> list[BenchmarkCase]:
    """Returns an inference case per precision, eager and compiled, including the transfers from and to the host."""
    return [_build_eval_case(config, dataset, mode) for mode in _prepare_execution_modes(quick)]


class _ExecutionMode(NamedTuple):
    precision: str
    compiled: bool

    @property
    def name(self) -> str:
        return f"PyTorch {self.precision}" + (", compiled" if self.compiled else "")

    def wrap_model(self, model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.precision == "bfloat16")
        return autocast(torch.compile(model, dynamic=False, mode=_COMPILE_MODE) if self.compiled else model)


def _prepare_execution_modes(quick: bool) -> list[_ExecutionMode]:
    """Configures malloc, resets the compiler, and returns each supported precision, eager and compiled."""
    disable_malloc_trim()
    torch.compiler.reset()  # otherwise Dynamo reaches its recompile limit after eight models and falls back to eager
    has_bfloat16 = DEVICE.type == "cuda" or HAS_BFLOAT16
    precisions = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    # On a GPU, float32 cannot be the fastest, and compiling it takes a minute.
    compiled_precisions = [] if quick else precisions[-1:] if DEVICE.type == "cuda" else precisions
    eager_modes = [_ExecutionMode(precision, compiled=False) for precision in precisions]
    return eager_modes + [_ExecutionMode(precision, compiled=True) for precision in compiled_precisions]


def _create_model(config: Config, dataset: Dataset) -> torch.nn.Module:
    model = MODELS[config.model](len(dataset.class_names), dataset.train.input_spec.shape[0])
    return model.to(DEVICE, memory_format=torch.channels_last)


def _normalize_images(images: np.ndarray) -> torch.Tensor:
    return (torch.tensor(images, device=DEVICE) / 64 - 2).permute(0, 3, 1, 2)


def _build_train_case(config: Config, dataset: Dataset, mode: _ExecutionMode) -> BenchmarkCase:
    model, batch = _create_model(config, dataset), dataset.train.select(slice(config.batch_size))
    trainable_params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable_params, 0.01, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)
    forward = mode.wrap_model(model)
    images, labels = _normalize_images(batch.read_inputs()), torch.tensor(batch.labels, device=DEVICE).long()
    # Synchronizing after every step would leave a GPU idle.
    step_count = 20 if DEVICE.type == "cuda" else 1

    def run() -> None:
        for _ in range(step_count):
            functional.cross_entropy(forward(images).float(), labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()

    return build_case(mode.name, run, step_count * len(labels))


def _build_eval_case(config: Config, dataset: Dataset, mode: _ExecutionMode) -> BenchmarkCase:
    forward, images = mode.wrap_model(_create_model(config, dataset).eval()), dataset.test.read_inputs()
    batches = np.split(images, len(images) // config.batch_size)

    @torch.no_grad()
    def run() -> None:
        torch.cat([forward(_normalize_images(batch)).clone() for batch in batches]).cpu()

    return build_case(mode.name, run, len(images))


def build_case(name: str, workload_fn: Callable[[], None], example_count: int) -> BenchmarkCase:
    def run() -> int:
        workload_fn()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return example_count

    start_time = time.perf_counter()
    run()
    compile_seconds = time.perf_counter() - start_time if "compiled" in name else None
    return BenchmarkCase(name, run, compile_seconds, _measure_peak_bytes(run))


def _measure_peak_bytes(run: Callable[[], int]) -> int | None:
    if DEVICE.type == "cuda":  # the profiler does not record the memory pools of CUDA graphs
        return None
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
