"""Measures how groups are found and split. docs/groups.md has the results.

usage: python -m experiments.groups DATASET...

For each image dataset, such as cifar10 or an .npz file, it reports how many of the images are joined with another, and
how many copies of its test images are found among all of them. Then it compares the splitter with scikit-learn's,
and simulates the false positive rate of the intervals on grouped test sets.
"""

import io
import sys
import time
from collections.abc import Iterable

import numpy as np
from PIL import Image
from sklearn.model_selection import StratifiedGroupKFold

from jaxls.comparison.jackknife import assign_blocks, compute_design_effect, compute_mean_replicates
from jaxls.comparison.statistics import BETTER, WORSE, compute_paired_differences
from jaxls.data.image_copies import find_image_copies
from jaxls.data.images import to_pil_image
from jaxls.data.partition import assign_parts
from jaxls.data.signatures import SignatureCollector, make_thumbnail
from jaxls.data.sources.registry import load_dataset

# The scale, the format and the quality of each kind of copy.
_COPY_KINDS = (
    (1, "JPEG", 75),
    (1, "JPEG", 30),
    (1, "WEBP", 60),
    (2, "JPEG", 75),
    (0.75, "PNG", None),
    (0.75, "JPEG", 75),
    (0.5, "PNG", None),
    (0.5, "JPEG", 75),
)
_FOLD_COUNT = 5
_STUDY_COUNT = 1000


def make_copy(pixels: np.ndarray, scale: float, image_format: str, quality: int | None) -> Image.Image:
    image, buffer = to_pil_image(pixels), io.BytesIO()
    image.resize((round(scale * image.width), round(scale * image.height))).save(buffer, image_format, quality=quality)
    return Image.open(buffer)


def collect_signatures(images: Iterable[Image.Image]) -> np.ndarray:
    collector = SignatureCollector()
    for image in images:
        collector.add_thumbnail(make_thumbnail(image))
    return collector.get_signatures()


def measure_copies(name: str) -> None:
    dataset = load_dataset(name)
    images = np.concatenate([dataset.test.read_inputs(), dataset.train.read_inputs()])
    labels = np.concatenate([dataset.test.labels, dataset.train.labels])
    signatures = collect_signatures(map(to_pil_image, images))
    ids = find_image_copies(signatures, labels)
    print(f"{name}: {np.mean(np.bincount(ids)[ids] > 1):.2%} of {len(ids):,} images are joined with another")
    kinds = np.arange(dataset.test.size) % len(_COPY_KINDS)
    copies = collect_signatures(make_copy(images[index], *_COPY_KINDS[kind]) for index, kind in enumerate(kinds))
    ids = find_image_copies(np.concatenate([signatures, copies]), np.concatenate([labels, dataset.test.labels]))
    is_found = ids[: len(copies)] == ids[len(images) :]
    for index, kind in enumerate(_COPY_KINDS):
        print(f"  scale, format and quality {kind}: {is_found[kinds == index].mean():.1%} found")
    print(f"  all {len(copies):,} copies: {is_found.mean():.1%} found")
    for count in (25_000, 100_000, 400_000):  # repeats the images, in other orders of their coefficients
        repeated, rng = np.resize(signatures, count), np.random.default_rng(0)
        for start in range(len(signatures), count, len(signatures)):
            patterns = repeated["pattern"][start : start + len(signatures)]
            patterns[:] = rng.permutation(patterns, axis=1)
        start_time = time.process_time()
        find_image_copies(repeated, np.resize(labels, count))
        print(f"  searching {count:,} signatures: {time.process_time() - start_time:.1f} CPU seconds")


def measure_splitters(group_count: int) -> None:
    """Groups have a geometric size with a mean of 5, and mixed labels."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(group_count), rng.geometric(0.2, group_count))
    labels = rng.choice(3, len(groups), p=[0.8, 0.15, 0.05])

    def split_with_sklearn() -> np.ndarray:
        folds = np.empty(len(groups), int)
        for fold, (_, rows) in enumerate(StratifiedGroupKFold(_FOLD_COUNT).split(groups, labels, groups)):
            folds[rows] = fold
        return folds

    splitters = {
        "StratifiedGroupKFold": split_with_sklearn,
        "jaxls": lambda: assign_parts(labels, groups, [1 / _FOLD_COUNT] * _FOLD_COUNT),
    }
    for name, split in splitters.items():
        start_time = time.process_time()
        folds = split()
        seconds = time.process_time() - start_time
        shares = np.array([np.bincount(folds[labels == label]) / np.sum(labels == label) for label in range(3)])
        deviation = 100 * np.abs(shares - 1 / _FOLD_COUNT).max()
        print(f"{name}, {group_count:,} groups: {seconds:.2f} CPU seconds; shares are off by {deviation:.2f} points")


def measure_false_positives(sizes: np.ndarray) -> None:
    """Simulates 3 equal methods with 5 seeds, on test groups of `sizes`. A group's examples tend to fail together."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    counts = {"examples": 0, "groups": 0}
    for _ in range(_STUDY_COUNT):
        group_effects = rng.normal(size=(1, 1, len(sizes))) + 0.5 * rng.normal(size=(3, 1, len(sizes)))
        errors = 1.0 * (group_effects[..., groups] + 0.4 * rng.normal(size=(3, 5, len(groups))) > 0.6)
        differences = errors[1:] - errors[0]
        for unit, ids in (("examples", np.arange(len(groups))), ("groups", groups)):
            replicates = np.apply_along_axis(compute_mean_replicates, 2, differences, assign_blocks(len(ids), ids))
            weight = compute_design_effect(errors[0, 0], ids) / len(ids)
            results = compute_paired_differences(differences.mean(2), replicates, example_weight=weight)
            counts[unit] += any(each.finding in (BETTER, WORSE) for each in results)
    rates = ", ".join(f"{count / _STUDY_COUNT:.1%} resampling {unit}" for unit, count in counts.items())
    print(f"{len(sizes)} groups of {sizes.min()} to {sizes.max()}: false positives in {rates}")


if __name__ == "__main__":
    for dataset_name in sys.argv[1:]:
        measure_copies(dataset_name)
    for size in (60, 1000, 100_000):
        measure_splitters(size)
    for group_sizes in (np.full(60, 10), np.full(8, 75), np.geomspace(1, 100, 60).astype(int)):
        measure_false_positives(group_sizes)
