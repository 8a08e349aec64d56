"""Runs the comparisons behind docs/advice.md, and copies each summary.csv to studies/.

usage: python experiments/studies.py NOISY_LABELS.npy [STUDY ...]

NOISY_LABELS.npy is the array `worse_label` of CIFAR-10N (Wei et al. 2022). Every study trains on a subset of CIFAR-10's
training images, and tests on its first 2,000 test images, whose labels are clean.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

import jaxls
from jaxls.data.sources.registry import load_dataset
from jaxls.runtime.process import disable_malloc_trim, enable_compilation_cache
from jaxls.smoothing.registry import METHODS

_OUTPUT_DIRECTORY = Path(__file__).parent / "studies"
_IMAGE_COUNT = 2000
_IMBALANCE_RATIO = 50
_SHOT_COUNT = 5

_FROZEN_FLAGS: dict[str, Any] = {
    "flagfile": "finetune.flags",
    "image_size": 98,
    "learning_rate": 2e-4,
    "head_rate": 100,
    # These two need a teacher, and ordered classes.
    "methods": [name for name in METHODS if name not in ("distillation", "ordinal")],
}
_SCRATCH_FLAGS: dict[str, Any] = {
    "flagfile": "hard.flags",
    "image_size": 16,
    "scales": "1",
    "width": 0.25,
    "batch_size": 200,
    "epochs": 15,
    "shift": 0,
    "tta": False,
    "watch_examples": 50,
    "validation_fraction": 0.25,
    "seeds": 3,
    "methods": ["hard", "uniform", "ols", "generalized_ce", "elr", "self_adaptive"],
}


def list_studies(labels: np.ndarray, noisy_labels: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray, dict]]:
    """Returns the ids of the training images, all (50,000,) labels and the flags of each study, by its name."""
    ids = np.arange(_IMAGE_COUNT)
    ranks = np.array([np.count_nonzero(labels[:index] == labels[index]) for index in ids])  # within the class
    tail_counts = np.geomspace(_IMAGE_COUNT / 10, _IMAGE_COUNT / 10 / _IMBALANCE_RATIO, 10).round()
    return {
        "clean": (ids, labels, _FROZEN_FLAGS),
        "human-noise": (ids, noisy_labels, _FROZEN_FLAGS),
        "symmetric-noise": (ids, labels, _FROZEN_FLAGS | {"noise_rate": 0.4}),
        "long-tail": (ids[ranks < tail_counts[labels[ids]]], labels, _FROZEN_FLAGS | {"metric": "balanced_error"}),
        "few-shot": (ids[ranks < _SHOT_COUNT], labels, _FROZEN_FLAGS),
        "scratch-human-noise": (np.arange(2 * _IMAGE_COUNT), noisy_labels, _SCRATCH_FLAGS),
    }


def main(noisy_labels_path: str, *names: str) -> None:
    enable_compilation_cache()
    disable_malloc_trim()
    cifar = load_dataset("cifar10")
    test = cifar.test.select(slice(_IMAGE_COUNT))
    studies = list_studies(cifar.train.labels, np.load(noisy_labels_path))
    _OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in names or studies:
        ids, labels, flags = studies[name]
        arrays = {"x_train": cifar.train.read_inputs(ids), "y_train": labels[ids]}
        arrays |= {"x_test": test.read_inputs(), "y_test": test.labels}
        summary = jaxls.compare_methods(arrays, workdir=f"runs/studies/{name}", best=False, **flags)
        shutil.copy(Path(summary["workdir"], "summary.csv"), _OUTPUT_DIRECTORY / f"{name}.csv")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
