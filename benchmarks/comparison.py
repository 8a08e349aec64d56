"""Benchmarks the default comparison on vectors against scikit-learn's LogisticRegressionCV, as whole processes."""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkResult, report_durations, run_round_robin
from jaxls.data.label_noise import add_noise

_FEATURE_COUNT, _TEST_SIZE = 384, 2000
_LATENT_SIZE = 64
_TIME_SLICE_SECONDS = 2
_PEER_SCRIPT = """
import sys, warnings
import numpy as np
from sklearn.linear_model import LogisticRegressionCV
warnings.simplefilter("ignore")
arrays = np.load(sys.argv[1])
predicted = LogisticRegressionCV().fit(arrays["x_train"], arrays["y_train"]).predict(arrays["x_test"])
print(np.mean(predicted == arrays["y_test"]))
"""


def time_comparisons(quick: bool, features_path: Path | None = None) -> Iterator[BenchmarkResult]:
    """Yields the results for generated features and those of `features_path`, with their labels and 40% wrong ones."""
    train_size, num_classes = (200, 3) if quick else (3000, 100)
    datasets = {"generated features": _generate_features(train_size, num_classes)}
    datasets |= {features_path.name: dict(np.load(features_path))} if features_path else {}
    for (name, arrays), noise_rate in itertools.product(datasets.items(), [0.4] if quick else [0, 0.4]):
        num_classes = int(arrays["y_train"].max()) + 1
        labels = add_noise(arrays["y_train"], num_classes, "symmetric", noise_rate, 0)
        shape = "{:,} × {:,}".format(*arrays["x_train"].shape)
        title = f"comparing on {name}, {shape}, {num_classes} classes, {noise_rate:.0%} noise"
        yield _time_comparison(title, arrays | {"y_train": labels})


def _generate_features(train_size: int, num_classes: int) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file. Like embeddings, the classes overlap in a subspace of correlated features."""
    generator = np.random.default_rng(0)
    labels = np.arange(train_size + _TEST_SIZE) % num_classes
    latents = 0.6 * generator.normal(size=(num_classes, _LATENT_SIZE))[labels]
    latents += generator.normal(size=latents.shape)
    features = latents @ generator.normal(0, _LATENT_SIZE**-0.5, (_LATENT_SIZE, _FEATURE_COUNT))
    features = (features + generator.normal(size=features.shape)).astype(np.float32)
    return {
        "x_train": features[:train_size],
        "y_train": labels[:train_size],
        "x_test": features[train_size:],
        "y_test": labels[train_size:],
    }


def _time_comparison(title: str, arrays: dict[str, np.ndarray]) -> BenchmarkResult:
    """jaxls compares three methods, writes its report and trains best/, first with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := f"{directory}/features.npz", **arrays)  # type: ignore[arg-type]
        command = [sys.executable, "-m", "jaxls.compare", f"--dataset={path}", f"--compilation_cache={directory}/cache"]
        commands = [[*command, f"--workdir={directory}/cold"], [sys.executable, "-c", _PEER_SCRIPT, path]]
        cold, peer = run_round_robin(commands, _TIME_SLICE_SECONDS)
        (warm,) = run_round_robin([[*command, f"--workdir={directory}/warm"]])
        accuracy = json.loads(Path(directory, "cold/best/result.json").read_text())["test_accuracy"]
    durations = {
        "jaxls": (cold.seconds, f"accuracy {accuracy:.2%}"),
        "jaxls, compiled before": (warm.seconds, ""),
        "LogisticRegressionCV": (peer.seconds, f"accuracy {float(peer.stdout):.2%}"),
    }
    return report_durations(title, durations)
