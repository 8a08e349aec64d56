"""Benchmarks the trainer's own train step and evaluation on random images, including input pipeline and optimizer."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers
from benchmarks.harness import BenchmarkCase, BenchmarkResult, get_peak_bytes, report_durations, run_benchmark
from benchmarks.reference_backend import REFERENCE_BACKEND
from jaxls.cli.flags import parse_flags
from jaxls.config import Config
from jaxls.data.dataset import Dataset, Split
from jaxls.runtime.compute_policy import ComputePolicy
from jaxls.smoothing.registry import METHODS
from jaxls.training.loop import compute_dispatch_size
from jaxls.training.methods import needs_teacher
from jaxls.training.trainer import Trainer

TRAINABLE_METHODS = [name for name in METHODS if not needs_teacher(name)]
_MODEL_NAMES = ("resnet18", "resnet56", "speednet")
_MAX_ACCELERATOR_DISPATCH_SIZE = 100  # the steps in one epoch of ols.flags
_REFERENCE_NAME = "stock JAX"
# Flax's defaults. Loops are off because, inside one, XLA lowers these convolutions to a far slower CPU kernel.
_REFERENCE_POLICY = ComputePolicy(REFERENCE_BACKEND, jnp.float32, use_loops=False)


def time_models(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the training throughput of jaxls, the reference backend and PyTorch for each model."""
    for model in ["resnet20"] if quick else _MODEL_NAMES:
        config = Config(model=model, smoothing="uniform", batch_size=32 if quick else 128)
        dataset = make_random_dataset(config)
        cases = [
            build_train_case("jaxls", config, dataset),
            build_train_case(_REFERENCE_NAME, config, dataset, policy=_REFERENCE_POLICY),
            *peers.build_train_cases(config, dataset, quick),
        ]
        title = f"training {model}, batch {config.batch_size}"
        yield run_benchmark(
            title, cases, _REFERENCE_NAME, round_count=3 if quick else 5, min_seconds=0.2 if quick else 1
        )


def time_evaluation(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields each model's inference throughput, from uint8 images on the host to logits on the host as in `predict`."""
    for model in ["resnet20"] if quick else _MODEL_NAMES:
        config = Config(model=model, batch_size=50 if jax.default_backend() == "cpu" else 2000)
        dataset = make_random_dataset(config)
        cases = [
            _build_eval_case("jaxls", config, dataset),
            _build_eval_case(_REFERENCE_NAME, config, dataset, _REFERENCE_POLICY),
            *peers.build_eval_cases(config, dataset, quick),
        ]
        yield run_benchmark(f"evaluating {model}", cases, _REFERENCE_NAME, round_count=3)


def time_input_shapes(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields training throughput at shapes that the kernels were not tuned for, on resnet20, their worst case."""
    for batch_size, image_size in [] if quick else [(50, 32), (512, 32), (128, 28), (128, 64)]:
        config = Config(model="resnet20", batch_size=batch_size)
        dataset = make_random_dataset(config, image_size=image_size)
        cases = [
            build_train_case("jaxls", config, dataset),
            build_train_case(_REFERENCE_NAME, config, dataset, policy=_REFERENCE_POLICY),
        ]
        title = f"training resnet20, batch {batch_size}, {image_size} pixels"
        yield run_benchmark(title, cases, _REFERENCE_NAME, round_count=3)


def time_compilation(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the time to trace and compile all programs of ols.flags, for each method of a comparison."""
    if quick:
        return
    config = Config(**parse_flags(["--flagfile=ols.flags"], Config)[0])
    methods, durations = {"first method": "ols", "second method": "uniform", "third method": "hard"}, {}
    trainer = Trainer(config, make_random_dataset(config), jax.local_devices()[:1], specs=list(methods.values()))
    chunk = next(trainer.loader.iterate_chunks(config.seed, 0))
    for name, method in methods.items():
        steps = trainer.get_steps(method)
        state, start_time = trainer.parallel.replicate(steps.create_state(config.seed)), time.perf_counter()
        list(steps.compile_all(state, chunk))
        durations[name] = (time.perf_counter() - start_time, method)
    yield report_durations("compiling ols.flags", dict(reversed(durations.items())))


def time_device_scaling(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the training throughput of ols.flags by device count, or nothing if there is only one device."""
    device_counts = [count for count in (1, 2, 4, 8, 16) if count <= jax.local_device_count()]
    if len(device_counts) > 1 and not quick:
        config = load_ols_config("--batch_size=800")
        dataset = make_random_dataset(config)
        cases = [build_train_case(f"on {count}", config, dataset, device_count=count) for count in device_counts]
        yield run_benchmark("ols.flags at batch 800, by the number of devices", cases, "on 1", round_count=3)


def load_ols_config(*flags: str) -> Config:
    """Returns the config of ols.flags without progressive resizing and pruning, overridden by `flags`."""
    return Config(**parse_flags(["--flagfile=ols.flags", "--scales=1", "--keep_fractions=1", *flags], Config)[0])


def make_random_dataset(config: Config, num_classes: int = 10, image_size: int = 32) -> Dataset:
    """Returns a dataset whose train and test splits are the same (16 * batch_size, image_size, image_size, 3) noise."""
    num_examples = 16 * config.batch_size
    images = np.random.default_rng(0).integers(256, size=(num_examples, image_size, image_size, 3), dtype=np.uint8)
    split = Split.from_arrays(images, np.arange(num_examples) % num_classes)
    return Dataset(split, split, tuple(map(str, range(num_classes))))


def build_train_case(
    name: str,
    config: Config,
    dataset: Dataset,
    *,
    device_count: int = 1,
    policy: ComputePolicy | None = None,
    compiler_options: dict[str, Any] | None = None,
) -> BenchmarkCase:
    """Compiles the train step and returns a case that runs one dispatch of as many steps as the trainer would choose.

    `policy` and `compiler_options` replace the trainer's.
    """
    trainer = Trainer(config, dataset, jax.local_devices()[:device_count], policy)
    parallel = trainer.parallel
    if compiler_options is not None:
        parallel.compiler_options = compiler_options
    steps, chunk = trainer.get_steps(config.smoothing), next(trainer.loader.iterate_chunks(config.seed, 0))
    state, dispatch_size = parallel.replicate(steps.create_state(config.seed)), 1
    executable = parallel.wait_for_compilation(steps.compile_steps_async(state, chunk, 1))

    def run() -> int:
        nonlocal state, dispatch_size
        step_count, start_time = dispatch_size, time.perf_counter()
        state = jax.block_until_ready(steps.run_steps(state, chunk, step_count, 1))
        if trainer.network.policy.use_loops:
            dispatch_size = compute_dispatch_size((time.perf_counter() - start_time) / step_count)
            dispatch_size = dispatch_size if parallel.on_cpu else min(dispatch_size, _MAX_ACCELERATOR_DISPATCH_SIZE)
        return step_count * config.batch_size

    return BenchmarkCase(name, run, parallel.compile_seconds, get_peak_bytes(executable))


def _build_eval_case(name: str, config: Config, dataset: Dataset, policy: ComputePolicy | None = None) -> BenchmarkCase:
    network = Trainer(config, dataset, jax.local_devices()[:1], policy).network
    variables = network.parallel.replicate(network.create_variables(config.seed))

    def run() -> int:
        # A new `Split` forces a host-to-device transfer on every call, as in the peers' cases.
        return len(network.evaluator.compute_logits(variables, dataset.test.select(slice(None))))

    run()
    return BenchmarkCase(name, run, network.parallel.compile_seconds)
