"""Loads scikit-learn's handwritten digits (Alpaydin and Kaynak): 1,797 images of 8 × 8 pixels, with no download."""

import importlib.metadata
import string

import numpy as np

from jaxls.data.dataset import Dataset, Split
from jaxls.data.sources.source import DataSource, LoadOptions

_FILE = "sklearn/datasets/data/digits.csv.gz"
_TEST_SIZE = 360


def _load_dataset(name: str, options: LoadOptions) -> Dataset:
    # This reads the file behind `sklearn.datasets.load_digits`, whose import takes over a second.
    rows = np.loadtxt(str(importlib.metadata.distribution("scikit-learn").locate_file(_FILE)), int, delimiter=",")
    images = np.round(rows[:, :-1].reshape(-1, 8, 8, 1) * (255 / 16)).astype(np.uint8)
    test, train = Split.from_arrays(images, rows[:, -1]).stratified_split(_TEST_SIZE)
    return Dataset(train, test, tuple(string.digits))


SOURCE = DataSource(lambda name: name == "digits", _load_dataset, names=("digits",))
