"""Benchmarks jaxls against its peers, and writes results.json and report.html."""

import argparse
import functools
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import cpuinfo
import jax

from benchmarks import (
    accelerator,
    commands,
    comparison,
    input_pipeline,
    linear_losses,
    losses,
    peers,
    processes,
    report,
    training,
)
from benchmarks.harness import BenchmarkResult
from jaxls.runtime.process import disable_malloc_trim


def _import_if_pytorch(module_name: str, function_name: str) -> Callable[[bool], Iterable[BenchmarkResult]]:
    """Returns a part whose module requires PyTorch. Without it, the part has no results."""
    if not peers.HAS_PYTORCH:
        return lambda quick: []
    return lambda quick: getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)(quick)


# The parts that start subprocesses run first, before this process allocates GPU memory.
PARTS = {
    "accelerator": accelerator.run_benchmarks,
    "recipe": processes.time_recipe,
    "quick_start": commands.time_quick_start,
    "prediction": commands.time_prediction,
    "comparison": comparison.time_comparisons,
    "compilation": training.time_compilation,
    "models": training.time_models,
    "user_modules": _import_if_pytorch("user_modules", "time_networks"),
    "backbones": _import_if_pytorch("backbones", "time_backbones"),
    "shapes": training.time_input_shapes,
    "evaluation": training.time_evaluation,
    "devices": training.time_device_scaling,
    "cross_entropy": losses.time_cross_entropy,
    "linear_cross_entropy": linear_losses.time_linear_cross_entropy,
    "method_losses": losses.time_method_losses,
    "input_pipeline": input_pipeline.time_input_pipelines,
}


def main() -> None:
    """Runs the parts that `--parts` selects, and exits with status 1 if any case failed."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[name for name in PARTS if name != "accelerator"])
    parser.add_argument("--quick", action="store_true", help="use small sizes, and skip the slow parts")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="the output directory")
    parser.add_argument("--seed", type=int, default=0, help="the seed of all runs of the part `recipe`")
    parser.add_argument("--other_checkout", type=Path, help="another version of jaxls, which `recipe` also times")
    parser.add_argument("--features", type=Path, help="an .npz of x_train, y_train, x_test and y_test for `comparison`")
    options = parser.parse_args()
    disable_malloc_trim()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    options.out.mkdir(parents=True, exist_ok=True)
    results: list[BenchmarkResult] = []
    parts = PARTS | {
        "recipe": functools.partial(processes.time_recipe, seed=options.seed, other_checkout=options.other_checkout),
        "comparison": functools.partial(comparison.time_comparisons, features_path=options.features),
    }
    for run_part in (run_part for name, run_part in parts.items() if name in options.parts):
        for result in run_part(options.quick):
            results.append(result)
            _write_results(options.out, results)  # after every benchmark, so that an interruption loses at most one
    if results:
        print(f"The report is {options.out / 'report.html'}")
    else:
        print(f"--parts {' '.join(options.parts)} has no benchmarks for these options and devices.")
    if failures := [failure for result in results for failure in result.get("failures", ())]:
        sys.exit("Some cases failed:\n" + "\n".join(failures))


def _write_results(output_directory: Path, results: list[BenchmarkResult]) -> None:
    document = {"machine": _describe_machine(), "races": results}
    (output_directory / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    (output_directory / "report.html").write_text(report.render_report(document), encoding="utf-8")


@functools.cache
def _describe_machine() -> dict[str, str]:
    cpu_info = cpuinfo.get_cpu_info()
    extensions = [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in cpu_info.get("flags", ())]
    versions = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    return {
        "processor": f"{cpu_info.get('brand_raw')}, {os.process_cpu_count()} cores, {' '.join(extensions)}",
        "devices": f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}",
        "python": platform.python_version(),
        **{name: versions.get(name, "not installed") for name in ("jax", "flax", "optax", "torch")},
    }


if __name__ == "__main__":
    main()
