"""Times benchmark cases in interleaved rounds, so that drift in the machine's speed affects all cases equally."""

import contextlib
import operator
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil

type BenchmarkResult = dict[str, Any]  # one element of "races" in results.json


class BenchmarkCase(NamedTuple):
    """One implementation to time."""

    name: str
    run: Callable[[], int]  # blocks until its computation is complete, and returns the number of examples processed
    compile_seconds: float | None = None
    peak_bytes: int | None = None  # excluding the inputs


class ProcessResult(NamedTuple):
    """The wall time of a process, excluding the time that it was suspended, and its standard output."""

    seconds: float
    stdout: str


def run_benchmark(
    title: str, cases: Sequence[BenchmarkCase], baseline: str, round_count: int, min_seconds: float = 0.2
) -> BenchmarkResult:
    """Warms up `cases`, and then runs each for at least `min_seconds` per round, reversing their order every round.

    Prints and returns each case's throughput, and the median of its per-round ratios to the case named `baseline`.
    """
    throughputs: dict[str, list[float]] = {case.name: [] for case in cases}
    for case in cases:
        case.run()
    for round_index in range(round_count):
        for case in cases[:: -1 if round_index % 2 else 1]:
            throughputs[case.name].append(_measure_throughput(case.run, min_seconds))
    rows = [
        {
            "name": name,
            "examples_per_second": statistics.median(throughputs[name]),
            "slowest": min(throughputs[name]),
            "fastest": max(throughputs[name]),
            "ratio": statistics.median(map(operator.truediv, throughputs[name], throughputs[baseline], strict=True)),
            "compile_seconds": compile_seconds,
            "peak_bytes": peak_bytes,
        }
        for name, _, compile_seconds, peak_bytes in cases
    ]
    _print_table(title, list(map(_format_row, rows)))
    return {"title": title, "baseline": baseline, "rounds": round_count, "rows": rows}


def run_round_robin(commands: Sequence[Sequence[str]], time_slice_seconds: float | None = None) -> list[ProcessResult]:
    """Runs `commands` one time slice at a time, with the others suspended, and returns their results in order.

    If `time_slice_seconds` is None, each runs to completion. A nonzero exit status raises `CalledProcessError`.
    """
    processes: dict[int, psutil.Popen] = {}
    seconds, outputs = [0.0] * len(commands), {}
    with contextlib.ExitStack() as stack:
        while pending_indices := [index for index in range(len(commands)) if index not in outputs]:
            for index in pending_indices:
                start_time = time.perf_counter()
                if index not in processes:
                    processes[index] = stack.enter_context(psutil.Popen(commands[index], stdout=subprocess.PIPE))
                    stack.callback(_kill_process, processes[index])
                process = processes[index]
                process.resume()
                try:
                    outputs[index] = process.communicate(timeout=time_slice_seconds)[0].decode()
                except subprocess.TimeoutExpired:
                    process.suspend()
                seconds[index] += time.perf_counter() - start_time
                if process.returncode:
                    raise subprocess.CalledProcessError(process.returncode, commands[index])
    return [ProcessResult(seconds[index], outputs[index]) for index in range(len(commands))]


def report_durations(title: str, durations: dict[str, tuple[float, str]]) -> BenchmarkResult:
    """Prints and returns the result for `durations`, which maps names to (seconds, note). The last is the baseline."""
    *_, (baseline, (baseline_seconds, _)) = durations.items()
    rows = [
        {"name": name, "seconds": seconds, "ratio": baseline_seconds / seconds, "note": note}
        for name, (seconds, note) in durations.items()
    ]
    _print_table(title, ["{name:34}{seconds:14,.1f} s{ratio:8.2f}x  {note}".format_map(row) for row in rows])
    return {"title": title, "baseline": baseline, "unit": "seconds", "rows": rows}


def get_peak_bytes(executable: Any) -> int:
    """Returns the bytes that one call of a compiled JAX function allocates in addition to its inputs."""
    memory = executable.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def _kill_process(process: psutil.Popen) -> None:
    """Sends SIGKILL, because a suspended process does not handle SIGINT."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def _measure_throughput(run: Callable[[], int], min_seconds: float) -> float:
    start_time, example_count = time.perf_counter(), 0
    while True:
        example_count += run()
        if (elapsed_seconds := time.perf_counter() - start_time) >= min_seconds:
            return example_count / elapsed_seconds


def _print_table(title: str, lines: list[str]) -> None:
    print(title, *lines, sep="\n  ", file=sys.stderr, flush=True)


def _format_row(row: dict) -> str:
    memory = "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:10,.1f} MB"
    compile_time = "" if row["compile_seconds"] is None else f"{row['compile_seconds']:8.1f} s to compile"
    return f"{row['name']:40}{row['examples_per_second']:14,.1f}/s{row['ratio']:8.2f}x{memory}{compile_time}"
