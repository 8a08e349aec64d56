"""Datasets that have the shapes of real ones, for compilation. They store one random image."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxls.config import Config
from jaxls.data.dataset import Dataset, Split
from jaxls.data.encoded_images import EncodedImageStore


class DatasetShape(NamedTuple):
    """The sizes of a dataset."""

    num_classes: int
    split_sizes: dict[str, int]
    image_size: int = 224  # unless a flag sets it
    channel_count: int = 3
    flip_by_default: bool = False


# By the value of `--dataset`.
DATASET_SHAPES = {
    "digits": DatasetShape(10, {"train": 1437, "test": 360}, 8, channel_count=1),
    "cifar10": DatasetShape(10, {"train": 50_000, "test": 10_000}, 32, flip_by_default=True),
    "cifar100": DatasetShape(100, {"train": 50_000, "test": 10_000}, 32, flip_by_default=True),
    "tfds:caltech_birds2011": DatasetShape(200, {"train": 5994, "test": 5794}),
    "tfds:oxford_flowers102": DatasetShape(102, {"train": 1020, "validation": 1020, "test": 6149}),
    "tfds:imagenet2012": DatasetShape(1000, {"train": 1_281_167, "test": 50_000}),
}


class _RepeatedImageStore:
    """A `Store` whose rows are all views of one image."""

    def __init__(self, image: np.ndarray, row_count: int) -> None:
        self._image, self.shape, self.dtype = image, (row_count, *image.shape), image.dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.broadcast_to(self._image, (*np.shape(rows), *self._image.shape))


def make_mock_dataset(config: Config, shape: DatasetShape | None = None) -> Dataset:
    """Returns a dataset of `shape`, by default that of `config.dataset`, stored as the flags of `config` require."""
    shape = shape or DATASET_SHAPES[config.dataset]
    side = config.resize or config.image_size or shape.image_size
    image = np.random.default_rng(0).integers(256, size=(side, side, shape.channel_count), dtype=np.uint8)
    make_store = _make_encoded_store if config.crop == "random_resized" else _RepeatedImageStore
    splits = {
        name: Split.from_arrays(make_store(image, size), np.arange(size) % shape.num_classes)
        for name, size in shape.split_sizes.items()
    }
    class_names = tuple(map(str, range(shape.num_classes)))
    return Dataset(**splits, class_names=class_names, flip_by_default=shape.flip_by_default)


def _make_encoded_store(image: np.ndarray, row_count: int) -> EncodedImageStore:
    decoded, buffer = Image.fromarray(image), io.BytesIO()
    decoded.save(buffer, "JPEG")
    encoded = buffer.getvalue()
    return EncodedImageStore((row_count, *image.shape), lambda row: decoded, lambda row: encoded, str)
