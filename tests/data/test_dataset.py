import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxls.data.dataset import Dataset, Split
from jaxls.data.label_noise import add_noise
from jaxls.errors import InputError

LABELS = np.repeat(np.arange(3, dtype=np.int32), [600, 300, 100])
SPLIT = Split.from_arrays(np.arange(1000), LABELS)
CLASS_NAMES = ("cat", "dog", "اسب")


def test_stratified_split_keeps_class_proportions_and_all_examples():
    subset, rest = SPLIT.stratified_split(200)
    assert_array_equal(np.bincount(subset.labels), [120, 60, 20])
    assert sorted([*subset.read_inputs(), *rest.read_inputs()]) == list(range(1000))
    assert_array_equal(LABELS[subset.read_inputs()], subset.labels)


def test_stratified_split_with_or_without_noise_selects_fixed_rows():
    noisy = Split(SPLIT.store, SPLIT.rows, add_noise(LABELS, 3, "pair", 0.4, 0), LABELS)
    assert (
        SPLIT.stratified_split(5)[0].rows.tolist()
        == noisy.stratified_split(5)[0].rows.tolist()
        == [27, 298, 553, 672, 859]
    )


def test_dataset_with_validation_and_a_subset_takes_both_from_the_training_split():
    full_dataset = Dataset.from_splits({"train": SPLIT}, CLASS_NAMES)
    dataset = full_dataset.with_validation(0.25).with_train_examples(100)
    assert [np.bincount(split.labels)[2] for split in dataset.splits.values()] == [10, 20, 20]
    assert len({row for split in dataset.splits.values() for row in split.rows}) == 100 + 200 + 200
    with pytest.raises(InputError, match="holds out 0 of 800"):
        full_dataset.with_validation(1e-4)
    with pytest.raises(InputError, match="exceeds the 800"):
        full_dataset.with_train_examples(801)


def test_with_train_examples_on_rare_classes_keeps_every_class_or_raises():
    dataset = Dataset.from_splits(
        {"train": Split.from_arrays(np.arange(506), np.repeat(range(3), [500, 4, 2]))}, CLASS_NAMES
    )
    assert np.bincount(dataset.with_validation(0.8).with_train_examples(50).train.labels).tolist() == [48, 1, 1]
    with pytest.raises(InputError, match="cannot cover all 3 classes"):
        dataset.with_train_examples(2)


@pytest.mark.parametrize("seed", range(20))
def test_hold_out_with_duplicates_keeps_them_together_and_keeps_every_class(seed):
    rng = np.random.default_rng(seed)
    digests = rng.integers(60, size=100).astype(np.uint64)
    split = Split.from_arrays(np.arange(100), np.minimum(digests % 20, 5), digests)
    held_out, rest = split.hold_out(count := rng.integers(1, 70))
    assert not set(held_out.digests) & set(rest.digests)
    assert set(rest.labels) == set(split.labels)
    assert (held_out.size + rest.size, held_out.size) == (100, pytest.approx(count, abs=3))


def test_hold_out_without_duplicates_equals_stratified_split():
    assert_array_equal(SPLIT.hold_out(200)[0].rows, SPLIT.stratified_split(200)[0].rows)
