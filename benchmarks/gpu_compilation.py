"""Compiles the programs of a run for an H100, without one, and prints their compile times and kernel counts.

Other arguments are the trainer's flags, which follow --flagfile=ols.flags. Nothing is autotuned or run.
"""

import argparse
import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax._src import pjit
from jax.extend.core import jaxpr_as_fun

from benchmarks.gpu_target import GpuProgram, compile_program, get_gpu_devices, make_abstract
from benchmarks.gpu_trainer import compile_run, create_trainer, prepare_run
from benchmarks.mock_datasets import DATASET_SHAPES, make_mock_dataset
from jaxls.cli.flags import parse_flags
from jaxls.config import Config
from jaxls.errors import InputError


def main(arguments: Sequence[str] | None = None) -> None:
    """Prints a row for each program, and their total."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_compilation", description=__doc__, allow_abbrev=False)
    parser.add_argument("--step_only", action="store_true", help="compile only the train step at full size")
    parser.add_argument("--hlo", type=Path, help="write the optimized HLO of that step to this file")
    options, flags = parser.parse_known_args(arguments)
    try:
        config = Config(**parse_flags(["--flagfile=ols.flags", *flags], Config)[0])
    except InputError as error:
        parser.error(str(error))
    if config.dataset not in DATASET_SHAPES:
        parser.error(f"--dataset={config.dataset} has no known shape; use one of {', '.join(DATASET_SHAPES)}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    with _record_jit_calls() as jit_calls:
        trainer = create_trainer(config, make_mock_dataset(config))
        steps, state, chunk = prepare_run(trainer, config)
        full_scale = max(map(trainer.plan.get_scale, range(trainer.plan.epochs)))
        step = steps.compile_steps_async(state, chunk, full_scale).result()
        programs = [step] if options.step_only else compile_run(trainer, config)
    if options.hlo:
        options.hlo.write_text(step.hlo_text, encoding="utf-8")
    if not options.step_only:
        programs = [*programs, *(_compile_jit_call(*call) for call in jit_calls)]
    _print_table(programs)
    kernel_counts = collections.Counter(step.list_kernels()).most_common()
    print(f"Kernels of {step.name}:", ", ".join(f"{count} {kind}" for kind, count in kernel_counts))


@contextlib.contextmanager
def _record_jit_calls() -> Iterator[list[tuple[str, Any, Any]]]:
    """Yields the name, jaxpr and abstract arguments of each program that runs outside `DataParallel`.

    These are plain `jax.jit` calls and eager operations. Here they run on the CPU, but a GPU host compiles them for its
    GPU. JAX has no public hook for them.
    """
    calls, call_jit = [], pjit._pjit_call_impl_python
    sharding = jax.sharding.make_single_device_sharding(get_gpu_devices()[0])

    def record_call(*arguments: Any, **parameters: Any) -> Any:
        calls.append((parameters["name"], parameters["jaxpr"], make_abstract(arguments, sharding)))
        return call_jit(*arguments, **parameters)

    with mock.patch.object(pjit, "_pjit_call_impl_python", record_call):
        yield calls


def _compile_jit_call(name: str, jaxpr: Any, arguments: Any) -> GpuProgram:
    sharding = jax.sharding.make_single_device_sharding(get_gpu_devices()[0])
    return compile_program(f"jit {name}", jax.jit(jaxpr_as_fun(jaxpr), out_shardings=sharding), *arguments)


def _print_table(programs: Sequence[GpuProgram]) -> None:
    rows = [(each.name, each.trace_seconds, each.compile_seconds, len(each.list_kernels())) for each in programs]
    rows.append(("total", *(sum(row[column] for row in rows) for column in (1, 2, 3))))
    print(f"{'program':<40}{'trace CPU s':>12}{'compile CPU s':>15}{'kernels':>9}")
    for name, trace_seconds, compile_seconds, kernel_count in rows:
        print(f"{name:<40}{trace_seconds:>12.1f}{compile_seconds:>15.1f}{kernel_count:>9}")


if __name__ == "__main__":
    main()
