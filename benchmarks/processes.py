"""Benchmarks the end-to-end wall time of whole processes on CIFAR-10."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.harness import BenchmarkResult, ProcessResult, report_durations, run_round_robin
from jaxls.data.sources.registry import load_dataset

_END_TO_END_TITLE = "CIFAR-10, the whole process"
_JAXLS_NAME = "jaxls, ols.flags"
_PEER_NAME = "the record in PyTorch"
_TIME_SLICE_SECONDS = 10
_SEED_COUNT = 5


def time_recipe(quick: bool, seed: int = 0, other_checkout: Path | None = None) -> Iterator[BenchmarkResult]:
    """Yields the wall time of ols.flags and of the PyTorch peer. They are time-sliced, since CPU runs take minutes.

    Each process reads its data from disk, trains, and evaluates with test-time augmentation. jaxls starts with an
    empty compilation cache. With `other_checkout`, that version's own ols.flags takes turns too.
    """
    if quick:
        return
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        peer_commands = {_PEER_NAME: _make_peer_command(_write_cifar10(directory))} if peers.HAS_PYTORCH else {}
        commands = {_JAXLS_NAME: _make_jaxls_command("main", directory / _JAXLS_NAME, "run")}
        if other_checkout:  # `python -m` imports from the working directory first
            name = f"{_JAXLS_NAME} of {other_checkout.resolve().name}"
            commands[name] = ["env", f"--chdir={other_checkout}", *_make_jaxls_command("main", directory / name, "run")]
        commands |= peer_commands
        outputs = run_round_robin([[*command, f"--seed={seed}"] for command in commands.values()], _TIME_SLICE_SECONDS)
        durations = {}
        for name, (seconds, stdout) in zip(commands, outputs, strict=True):
            results = json.loads(stdout) if name in peer_commands else [_read_result(directory / name / "run")]
            durations[name] = seconds, _format_accuracies(results)
        yield report_durations(f"{_END_TO_END_TITLE}, seed {seed}", durations)


def time_accelerator_recipe(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the wall time with a cold compilation cache, the wall time with a warm one, and the training time.

    On an accelerator, startup and compilation take far longer than training. The processes run sequentially.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        npz_path = _write_random_images(directory) if quick else _write_cifar10(directory)
        flags = [f"--dataset={npz_path}", "--width=0.02", "--scales=1", "--epochs=2"] if quick else []
        seed_count = 1 if quick else _SEED_COUNT
        eager_command = _make_peer_command(npz_path)
        cache_env = [f"TORCHINDUCTOR_CACHE_DIR={directory / 'inductor'}", f"TRITON_CACHE_DIR={directory / 'triton'}"]
        compiled_command = ["env", *cache_env, *eager_command, "--compile=reduce-overhead"]
        peer_commands = {_PEER_NAME: eager_command} | ({} if quick else {f"{_PEER_NAME}, compiled": compiled_command})
        peer_commands = peer_commands if peers.HAS_PYTORCH else {}

        for run_name, title in (("cold", _END_TO_END_TITLE), ("warm", f"{_END_TO_END_TITLE}, compiled before")):
            seconds, _ = _run_process([*_make_jaxls_command("main", directory, run_name), *flags])
            results = [_read_result(directory / run_name)]
            yield _report_runs(title, seconds, results, peer_commands, map(_run_process, peer_commands.values()))
        flags += ["--methods=ols", f"--seeds={seed_count}", "--validation_fraction=0", "--notune", "--nobest"]
        _run_process([*_make_jaxls_command("compare", directory, "seeds"), *flags])
        results = [_read_result(workdir) for workdir in (directory / "seeds").glob("ols-seed*")]
        fastest_peer = dict(list(peer_commands.items())[-1:])
        outputs = [_run_process([*command, f"--runs={seed_count}"]).stdout for command in fastest_peer.values()]
        peer_results = [(_compute_train_seconds(json.loads(output)), output) for output in outputs]
        title = f"CIFAR-10, the training alone, over {seed_count} runs"
        yield _report_runs(title, _compute_train_seconds(results), results, fastest_peer, peer_results)


def _make_jaxls_command(module: str, directory: Path, run_name: str) -> list[str]:
    path_flags = [f"--workdir={directory / run_name}", f"--compilation_cache={directory / 'compiled'}"]
    return [sys.executable, "-m", f"jaxls.{module}", "--flagfile=ols.flags", *path_flags]


def _make_peer_command(npz_path: Path) -> list[str]:
    return [sys.executable, "-m", "benchmarks.speedrun", f"--arrays={npz_path}"]


def _write_cifar10(directory: Path) -> Path:
    splits = load_dataset("cifar10", None, None).splits
    arrays = {f"x_{name}": split.read_inputs() for name, split in splits.items()}
    arrays |= {f"y_{name}": split.labels for name, split in splits.items()}
    np.savez(path := directory / "cifar10.npz", **arrays)
    return path


def _write_random_images(directory: Path) -> Path:
    x_train, x_test = np.random.default_rng(0).integers(256, size=(2, 16, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(16) % 2
    np.savez(path := directory / "random.npz", x_train=x_train, y_train=labels, x_test=x_test, y_test=labels)
    return path


def _report_runs(
    title: str,
    jaxls_seconds: float,
    jaxls_results: list[dict],
    peer_names: Iterable[str],
    peer_results: Iterable[tuple[float, str]],
) -> BenchmarkResult:
    """`peer_results` holds (seconds, stdout) pairs. The fastest peer is the baseline."""
    durations = {_JAXLS_NAME: (jaxls_seconds, _format_accuracies(jaxls_results))}
    for (seconds, stdout), name in sorted(zip(peer_results, peer_names, strict=True), reverse=True):
        durations[name] = seconds, _format_accuracies(json.loads(stdout))
    return report_durations(title, durations)


def _run_process(command: list[str]) -> ProcessResult:
    return run_round_robin([command])[0]


def _read_result(workdir: Path) -> dict:
    return json.loads((workdir / "result.json").read_text())


def _compute_train_seconds(results: list[dict]) -> float:
    """Returns the median, which is robust to the warmup in the first run of a process."""
    return statistics.median(result["train_seconds"] for result in results)


def _format_accuracies(results: list[dict]) -> str:
    accuracy, tta_accuracy = (
        statistics.mean(result[key] for result in results) for key in ("test_accuracy", "test_accuracy_tta")
    )
    return f"{tta_accuracy:.2%} with test-time augmentation, {accuracy:.2%} without"
