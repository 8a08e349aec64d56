import os
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxls.data.dataset import Split
from jaxls.data.preprocessing import ImagePreprocessor, Normalization
from jaxls.models.variables import ModelVariables
from jaxls.training import feature_cache

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 3), np.uint8)


@pytest.fixture(autouse=True)
def _use_small_files(monkeypatch):
    monkeypatch.setattr(feature_cache, "_FILE_IMAGE_COUNT", 4)


def count_computed(images=IMAGES, kernel=1, head=1, mean=0, size=4, flip=False, dtype="float32", head_count=2):
    """Checks the features of `images`, and returns the number that were not cached."""
    backbone = SimpleNamespace(
        template=SimpleNamespace(architecture=(head_count,)),
        preprocessor=ImagePreprocessor((size, size), flip),
        policy=SimpleNamespace(dtype=dtype),
        parallel=SimpleNamespace(devices=jax.devices()),
    )
    params = {"kernel": np.full(2, kernel), "head": np.full(2, head)}
    variables, counts = ModelVariables(params, {}, {}, Normalization(np.full(3, mean), np.ones(3))), []

    def compute_features(split):
        counts.append(split.size)
        return split.read_inputs().mean((1, 2), np.float32)

    cache = feature_cache.FeatureCache(backbone, variables, "cache")
    features = cache.get_features(Split.from_arrays(images, np.zeros(len(images))), compute_features)
    assert_array_equal(features, images.mean((1, 2), np.float32))
    return sum(counts)


def list_files():
    return sorted(Path("cache/features").iterdir())


def test_feature_cache_with_another_subset_computes_only_new_images():
    assert count_computed(IMAGES[:6]) == 6
    assert count_computed(IMAGES[[9, 5, 0, 9, 7]]) == 2
    assert count_computed(IMAGES[::-1]) == 2
    assert count_computed(head=2, flip=True) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": 2},
        {"mean": 1},
        {"size": 2},
        {"dtype": "bfloat16"},
        {"head_count": 1},
        {"images": IMAGES.reshape(10, 2, 8, 3)},
    ],
)
def test_feature_cache_with_other_weights_preprocessing_or_precision_misses(change):
    count_computed()
    assert count_computed(**change) == 10


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:-250] + b"\1" * 8 + data[-242:]])
def test_feature_cache_with_a_damaged_file_recomputes_its_images(damage):
    count_computed(IMAGES[:8])
    (path := list_files()[0]).write_bytes(damage(path.read_bytes()))
    assert [count_computed(IMAGES[:8]), count_computed(IMAGES[:8])] == [4, 0]


def test_feature_cache_over_its_limit_evicts_the_least_recently_used_file(monkeypatch):
    count_computed(IMAGES[:8])
    monkeypatch.setenv("JAXLS_CACHE_GB", str(2.5e-9 * list_files()[0].stat().st_size))
    Path("cache/features/notes.npz").write_bytes(bytes(10_000))
    for path in list_files():
        os.utime(path, (0, 0))
    count_computed(IMAGES[:4])
    count_computed(IMAGES[8:])
    assert len(list_files()) == 3
    assert [count_computed(IMAGES[:4]), count_computed(IMAGES[4:8])] == [0, 4]


def test_feature_cache_that_cannot_be_written_still_gives_the_features():
    Path("cache").touch()
    assert [count_computed(), count_computed()] == [10, 10]
