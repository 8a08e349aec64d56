"""Runs all GPU benchmarks, in under ten minutes on 16 cores. `--quick` uses small sizes and runs on any device."""

import dataclasses
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks import linear_losses, losses, peers, processes, training
from benchmarks.harness import BenchmarkCase, BenchmarkResult, run_benchmark
from benchmarks.workers import CaseBuilder, WorkerError, start_workers
from jaxls.config import Config
from jaxls.runtime.data_parallel import COMPILER_OPTIONS

_COMPILE_TIMEOUT_SECONDS = 300
_METHOD_WORKER_COUNT = 3
_XLA_DEFAULTS_NAME = "XLA's defaults"
# Each candidate is benchmarked separately, with XLA's defaults for all other options.
_OPTION_CANDIDATES: dict[str, dict[str, Any]] = {
    "no Triton matmuls": {"xla_gpu_enable_triton_gemm": False},
    "no fusion autotuner": {"xla_gpu_experimental_enable_fusion_autotuner": False},
    "autotune level 1": {"xla_gpu_autotune_level": 1},
    "autotune level 0": {"xla_gpu_autotune_level": 0},
    "convolution fusion on": {"xla_gpu_experimental_enable_conv_fusion": True},
    "convolution fusion off": {"xla_gpu_experimental_enable_conv_fusion": False},
    "convolutions and loops in CUDA graphs": {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,CONVOLUTION,WHILE"
    },
    "deterministic operations": {"xla_gpu_deterministic_ops": True},
}


class BenchmarkGroup(NamedTuple):
    """The builders of cases that are compared with each other. The baseline is the last case that builds."""

    title: str
    builders: Sequence[CaseBuilder]


def run_benchmarks(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the results of the end-to-end CIFAR-10 runs, and then those of the models, losses and compiler options."""
    yield from processes.time_accelerator_recipe(quick)
    yield from time_groups(_list_groups(quick), round_count=1 if quick else 5)


def time_groups(groups: Sequence[BenchmarkGroup], round_count: int) -> Iterator[BenchmarkResult]:
    """Compiles all cases in parallel, with one worker per builder, and then yields each group's result and failures."""
    deadline = time.monotonic() + _COMPILE_TIMEOUT_SECONDS
    builders = [(group.title, builder) for group in groups for builder in group.builders]
    cases: dict[str, list[BenchmarkCase]] = {group.title: [] for group in groups}
    failures: dict[str, list[str]] = {group.title: [] for group in groups}
    with start_workers([builder for _, builder in builders]) as workers:
        for (title, builder), worker in zip(builders, workers, strict=True):
            try:
                cases[title] += worker.wait_for_cases(deadline)
            except WorkerError as error:
                failures[title].append(f"{builder.func.__name__}({builder.args[0]}): {error}")
                print(f"{title}: {failures[title][-1]}", file=sys.stderr)
        for title, group_cases in cases.items():
            baseline = group_cases[-1].name if group_cases else ""
            result = run_benchmark(title, group_cases, baseline, round_count, min_seconds=0)
            yield result | {"failures": failures[title]}


def _list_groups(quick: bool) -> list[BenchmarkGroup]:
    config = training.load_ols_config(*(["--batch_size=4", "--width=0.02"] if quick else []))
    option_sets = {"jaxls": COMPILER_OPTIONS["gpu"], **_OPTION_CANDIDATES, _XLA_DEFAULTS_NAME: {}}
    if quick:  # a single compilation validates the names and values of all options
        option_sets = {"all options": functools.reduce(dict.__or__, option_sets.values())}
    # "hard" is sorted last, so that it is the baseline.
    methods = ["ols", "hard"] if quick else sorted(training.TRAINABLE_METHODS, key="hard".__eq__)
    method_shards = (
        [methods] if quick else [methods[index::_METHOD_WORKER_COUNT] for index in range(_METHOD_WORKER_COUNT)]
    )
    method_shards.sort(key=lambda shard: "hard" in shard)
    models = [("resnet20", 4, 8)] if quick else [("resnet18", 512, 32), ("resnet50", 128, 224)]
    loss_shapes = [(8, 100)] if quick else [(8192, 32_000), (8192, 128_256)]
    linear_shape = (8, 4, 100) if quick else (8192, 2048, 128_256)
    partial = functools.partial
    return [
        *(
            BenchmarkGroup(
                f"training {model}, batch {batch_size}, {image_size} pixels",
                [
                    partial(builder, model, batch_size, image_size)
                    for builder in (_build_model_cases, _build_peer_cases)
                ],
            )
            for model, batch_size, image_size in models
        ),
        *(
            BenchmarkGroup(
                f"cross_entropy in bfloat16, {shape[0]:,} × {shape[1]:,}", [partial(_build_loss_cases, shape)]
            )
            for shape in loss_shapes
        ),
        BenchmarkGroup(
            "linear_cross_entropy in bfloat16, {:,} × {:,} × {:,}".format(*linear_shape),
            [partial(_build_linear_loss_cases, linear_shape)],
        ),
        BenchmarkGroup(
            "each method in the step of ols.flags",
            [partial(_build_method_cases, shard, config) for shard in method_shards],
        ),
        BenchmarkGroup(
            "compiler options on the step of ols.flags",
            [partial(_build_option_cases, name, options, config) for name, options in option_sets.items()],
        ),
    ]


def _build_model_cases(model: str, batch_size: int, image_size: int) -> list[BenchmarkCase]:
    config = Config(model=model, smoothing="uniform", batch_size=batch_size)
    return [training.build_train_case("jaxls", config, training.make_random_dataset(config, image_size=image_size))]


def _build_peer_cases(model: str, batch_size: int, image_size: int) -> list[BenchmarkCase]:
    config = Config(model=model, batch_size=batch_size)
    return peers.build_compiled_train_cases(config, training.make_random_dataset(config, image_size=image_size))


def _build_loss_cases(shape: tuple[int, int]) -> list[BenchmarkCase]:
    return losses.build_cross_entropy_cases(*shape, dtype="bfloat16", compile_peer=True)


def _build_linear_loss_cases(shape: tuple[int, int, int]) -> list[BenchmarkCase]:
    chunk_sizes = (shape[0] // 4,)
    return linear_losses.build_linear_cross_entropy_cases(
        *shape, dtype="bfloat16", compile_peer=True, chunk_sizes=chunk_sizes
    )


def _build_method_cases(methods: Sequence[str], config: Config) -> list[BenchmarkCase]:
    dataset = training.make_random_dataset(config)
    return [training.build_train_case(name, dataclasses.replace(config, smoothing=name), dataset) for name in methods]


def _build_option_cases(name: str, options: dict[str, Any], config: Config) -> list[BenchmarkCase]:
    return [training.build_train_case(name, config, training.make_random_dataset(config), compiler_options=options)]
