"""Evaluates a run's temperature scaling on unseen images, for hard labels, uniform smoothing and OLS.

usage: python experiments/calibration.py IMAGE_COUNT DATASET_COUNT [the trainer's flags ...]

Each dataset is a disjoint subset of IMAGE_COUNT CIFAR-10 training images, of which the trainer holds out 20%. The
evaluation uses CIFAR-10's 10,000 test images, which no run reads.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxls
from jaxls.data.sources.registry import load_dataset

_METHODS = ("hard", "uniform", "ols")


def main(image_count: int, dataset_count: int, flags: list[str]) -> None:
    """Prints the test accuracy and the mean confidence, before and after scaling, for each dataset and method."""
    cifar = load_dataset("cifar10")
    test = cifar.test
    print("dataset  method   accuracy  raw confidence  calibrated confidence  gap")
    for index in range(dataset_count):
        train = cifar.train.select(slice(index * image_count, (index + 1) * image_count))
        with tempfile.TemporaryDirectory() as directory:
            np.savez(npz_path := Path(directory, "images.npz"), x_train=train.read_inputs(), y_train=train.labels)
            command = [
                sys.executable,
                "-m",
                "jaxls.compare",
                "--validation_fraction=0",
                *flags,
                "--seeds=1",
                "--notune",
                "--nobest",
            ]
            subprocess.run(
                [*command, f"--dataset={npz_path}", f"--workdir={directory}"], stdout=subprocess.DEVNULL, check=True
            )
            for method in _METHODS:
                predictor = jaxls.load_run(Path(directory, f"{method}-seed0"))
                probabilities = predictor(test.read_inputs())
                accuracy, confidence = np.mean(probabilities.argmax(1) == test.labels), probabilities.max(1).mean()
                unscaled = probabilities**predictor.temperature
                raw_confidence = np.mean(unscaled.max(1) / unscaled.sum(1))
                row = f"{accuracy:10.1%}{raw_confidence:16.1%}{confidence:23.1%}{100 * (confidence - accuracy):+6.1f}"
                print(f"{index:<9}{method:7}{row}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not (sys.argv[1] + sys.argv[2]).isdecimal():
        sys.exit(__doc__)
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
