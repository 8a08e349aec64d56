"""The data rules of format 1. Runs of that format resume and predict by these rules; new runs never use them.

A `legacy` argument marks the other differences: duplicates may span splits, a validation split never serves as the test
split, `--train_labels` matches files by index, flips are on, and 16-bit files have the full range.
"""

import hashlib
import re
from pathlib import Path

from jaxls.data.dataset import Dataset
from jaxls.data.image_files import is_visible, list_image_directories
from jaxls.data.sources.layout import Layout, list_labeled_files

_SPLIT_NAMES = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}
_FINGERPRINTED_IMAGE_COUNT = 64


def find_layout(root: Path) -> Layout:
    """Returns the layout of `root` without validation: the run has accepted it, and its fingerprint shows changes."""
    directories = {
        split: path
        for split, names in _SPLIT_NAMES.items()
        for path in list_image_directories(root)
        if _matches_split_name(path, names)
    }
    if "train" not in directories or not list_image_directories(directories["train"]):
        directories = {"train": root}
    return Layout(
        {split: list_labeled_files(path, list_image_directories(path)) for split, path in directories.items()}
    )


def compute_fingerprint(dataset: Dataset) -> str:
    """Returns the `data_fingerprint` of run.json, which covers all labels and a sample of the images."""
    digest = hashlib.sha256(repr(dataset.class_names).encode())
    for split in dataset.splits.values():
        digest.update(split.labels.tobytes())
        digest.update(split.read_inputs(slice(None, None, 1 + split.size // _FINGERPRINTED_IMAGE_COUNT)).tobytes())
    return digest.hexdigest()[:16]


def _matches_split_name(directory: Path, names: set[str]) -> bool:
    name = directory.name.lower()
    if name in names or names.isdisjoint(re.findall("[a-z]+", name)):
        return name in names
    return any(is_visible(path.name) and path.is_dir() for path in directory.iterdir())
