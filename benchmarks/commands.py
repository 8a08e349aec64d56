"""Benchmarks the commands whose time is mostly startup: the quick start and `predict`. Each is a whole process."""

import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.harness import BenchmarkResult, report_durations, run_round_robin

_ROUND_COUNT = 3
_PHOTO_COUNT, _PHOTO_SIZE = 300, (1024, 768)
_TRAINING_PHOTO_COUNT = 16
_SAVE_WEIGHTS_SCRIPT = """
import sys, safetensors.torch, timm
safetensors.torch.save_model(timm.create_model("resnet18"), sys.argv[1])
"""


def time_quick_start(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the wall time of quickstart.flags, with a warm and an empty compilation cache."""
    if quick:
        return
    seconds: dict[str, list[float]] = {"compiled before": [], "first launch": []}
    for _ in range(_ROUND_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            for name in reversed(seconds):
                flags = [f"--workdir={directory}/{name}", f"--compilation_cache={directory}/cache"]
                seconds[name].append(_time_command(_make_command("main", "--flagfile=quickstart.flags", *flags)))
    yield _report_medians("the quick start, the whole process", seconds)


def time_prediction(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the wall time of ResNet-18 at 224 pixels on one photo and on many, against a timm script."""
    if quick:
        return
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        photos = _write_photos(directory / "photos", _PHOTO_COUNT)
        _write_photos(directory / "training", _TRAINING_PHOTO_COUNT)
        workdir_flag, weights_path = f"--workdir={directory / 'run'}", str(directory / "timm.safetensors")
        flags = ["--model=resnet18", "--image_size=224", "--epochs=1", "--batch_size=4", "--learning_rate=0.001"]
        _time_command(_make_command("main", f"--dataset={directory / 'training'}", workdir_flag, *flags))
        commands = {"jaxls": _make_command("predict", workdir_flag)}
        if peers.HAS_PYTORCH:
            _time_command([sys.executable, "-c", _SAVE_WEIGHTS_SCRIPT, weights_path])
            commands["a timm script"] = [sys.executable, "-m", "benchmarks.timm_predict", weights_path]
        for title, paths in {"1 photo": photos[:1], f"{len(photos)} photos": photos}.items():
            _time_command([*commands["jaxls"], *paths[:_TRAINING_PHOTO_COUNT]])  # fills the compilation cache
            rounds = [[_time_command([*command, *paths]) for command in commands.values()] for _ in range(_ROUND_COUNT)]
            seconds = dict(zip(commands, zip(*rounds, strict=True), strict=True))
            yield _report_medians(f"predicting {title}, the whole process", seconds)


def _write_photos(directory: Path, count: int) -> list[str]:
    """Writes JPEGs of smooth noise, which have the file size of photos, in two classes. Returns their paths."""
    rng, paths = np.random.default_rng(0), [directory / f"class{index % 2}" / f"{index}.jpg" for index in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(rng.integers(256, size=(96, 128, 3), dtype=np.uint8))
        noise.resize(_PHOTO_SIZE, Image.Resampling.BICUBIC).save(path, quality=85)
    return list(map(str, paths))


def _make_command(module: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", f"jaxls.{module}", *flags]


def _time_command(command: list[str]) -> float:
    return run_round_robin([command])[0].seconds


def _report_medians(title: str, seconds: dict[str, Sequence[float]]) -> BenchmarkResult:
    notes = {name: f"{min(values):.1f} to {max(values):.1f} s" for name, values in seconds.items()}
    return report_durations(title, {name: (statistics.median(seconds[name]), notes[name]) for name in seconds})
