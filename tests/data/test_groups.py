import itertools
from pathlib import Path

import numpy as np
import pytest
from photos import make_copy, make_photo

from jaxls.data.dataset import Dataset, Split, compute_digests
from jaxls.data.duplicates import compute_vector_digests
from jaxls.data.groups import count_shared_examples
from jaxls.data.image_copies import find_image_copies
from jaxls.data.rules import FORMAT_2_RULES
from jaxls.data.signatures import compute_signatures, make_thumbnail
from jaxls.data.sources.registry import load_dataset

PATIENTS = np.arange(600) // 10


def make_dataset(vectors, labels, groups=None, sizes=None, **fields):
    vectors = np.asarray(vectors, np.float32)
    split = Split.from_arrays(vectors, labels, *compute_vector_digests(vectors), groups=groups)
    return Dataset.from_splits(split.partition(sizes or {"train": len(labels)}), "ab", **fields)


def make_patients(**options):
    return make_dataset(np.random.default_rng(0).normal(size=(600, 4)), PATIENTS % 2, PATIENTS, **options)


def assert_disjoint(dataset, keys):
    for first, second in itertools.combinations(dataset.splits.values(), 2):
        assert set(keys[first.rows]).isdisjoint(keys[second.rows])


def test_from_splits_keeps_groups_apart_in_test_and_validation():
    dataset = make_patients().with_validation(0.25)
    assert_disjoint(dataset, PATIENTS)
    assert [np.bincount(split.labels).tolist() for split in dataset.splits.values()] == [[180] * 2, [60] * 2, [60] * 2]
    assert "Groups: 36 train, 12 validation, 12 test" in dataset.describe()
    assert np.array_equal(dataset.merge_test().train.groups, PATIENTS[dataset.merge_test().train.rows])


def test_with_train_examples_selects_whole_groups():
    train = make_patients().with_train_examples(100).train
    assert np.unique(train.groups, return_counts=True)[1].tolist() == [10] * 10
    assert np.bincount(train.labels).tolist() == [50, 50]


def test_from_splits_under_format_2_rules_ignores_groups():
    assert make_patients(rules=FORMAT_2_RULES).train.groups is None


def test_from_splits_with_groups_in_two_given_splits_keeps_the_splits_and_says_so():
    dataset = make_patients(sizes={"train": 497, "test": 103})
    assert count_shared_examples(dataset.splits) == {"test": 3}
    assert "Your splits share groups: 3 of the 103 test examples" in dataset.describe()


def test_from_splits_with_one_group_for_each_class_raises():
    with pytest.raises(ValueError, match="each of their 2 groups is the only one with some class"):
        make_dataset(np.arange(40).reshape(20, 2), np.arange(20) % 2, np.arange(20) % 2)


def test_compute_fingerprints_changes_with_the_groups():
    vectors, sizes = np.random.default_rng(0).normal(size=(600, 4)), {"train": 500, "test": 100}
    first, second = (make_dataset(vectors, PATIENTS % 2, PATIENTS // size, sizes) for size in (1, 2))
    assert {name for name, _ in first.compute_fingerprints().items() ^ second.compute_fingerprints().items()} == {
        "the groups"
    }


def test_from_splits_joins_groups_that_share_a_copy_unless_it_chains_many():
    vectors = np.random.default_rng(0).normal(size=(600, 8))
    vectors[10] = vectors[0]
    vectors[200::10] = vectors[200]
    groups = make_dataset(vectors, PATIENTS % 2, PATIENTS).merge_test().train.groups
    assert groups[0] == groups[19]
    assert len(set(groups)) == 59


@pytest.mark.parametrize(("copy_count", "column_count"), [(4, 5), (2, 5), (4, 4), (30, 5)])
def test_from_splits_with_rows_repeated_far_above_chance_keeps_them_together(copy_count, column_count):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.tile(np.arange(distinct_count := 1200 // max(copy_count, 4)), copy_count))
    dataset = make_dataset(rng.integers(10, size=(distinct_count, column_count))[ids], ids % 2)
    assert np.isin(ids[dataset.test.rows], ids[dataset.train.rows]).mean() < (0.1 if column_count == 4 else 1e-9)


@pytest.mark.parametrize(("value_count", "column_count"), [(2, 3), (3, 5), (10, 3), (10, 5)])
@pytest.mark.parametrize("redundant_count", [0, 2])
def test_from_splits_with_rows_equal_by_chance_makes_no_groups(value_count, column_count, redundant_count):
    rng = np.random.default_rng(0)
    cells = (value_count * rng.random((1200, column_count)) ** 2).astype(int)
    dataset = make_dataset(np.hstack([cells, cells[:, :redundant_count] % 2]), cells[:, 0] % 2)
    assert "above chance" not in dataset.describe()
    assert dataset.train.groups is None or len(set(dataset.train.groups)) > 0.98 * dataset.train.size


def test_from_splits_with_an_oversampled_class_keeps_its_copies_together():
    ids = np.concatenate([np.arange(500), np.tile(np.arange(500, 520), 25)])
    dataset = make_dataset(np.random.default_rng(0).normal(size=(520, 4))[ids], (ids >= 500) * 1)
    assert_disjoint(dataset, ids)
    assert np.bincount(dataset.test.labels).tolist() == [100, 100]


@pytest.mark.parametrize("zero_fraction", [0.05, 0.32])
@pytest.mark.parametrize("sizes", [None, {"train": 2400, "test": 600}])
def test_from_splits_with_one_very_common_row_keeps_the_class_proportions(zero_fraction, sizes):
    rng = np.random.default_rng(0)
    labels = (np.arange(3000) % 20 == 0) * 1
    is_zero = (labels == 0) & (rng.random(3000) < zero_fraction)
    dataset = make_dataset(np.where(is_zero[:, None], 0, rng.normal(size=(3000, 6))), labels, sizes=sizes)
    assert [np.bincount(split.labels).tolist() for split in dataset.splits.values()] == [[2280, 120], [570, 30]]
    assert is_zero[dataset.test.rows].mean() == pytest.approx(is_zero.mean(), abs=0.04)


@pytest.mark.parametrize("crop", ["center", "random_resized"])
def test_load_directory_keeps_resized_and_recompressed_copies_together(crop):
    for index in range(30):
        (directory := Path("photos", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        (photo := make_photo(index, (96, 64))).save(directory / f"{index}-original.png")
        make_copy(photo, 0.5).save(directory / f"{index}-small.jpg")
        photo.resize((80, 80)).save(directory / f"{index}-stretched.webp")
    dataset = load_dataset("photos", side=8, crop=crop).with_validation(0.25)
    assert_disjoint(dataset, np.array([name.split("-")[0] for name in dataset.file_names]))
    assert "copies of an image share a group: 90 in 30 groups" in dataset.describe()


def test_from_splits_with_copies_in_arrays_of_two_splits_says_so():
    train = np.stack([make_photo(index) for index in range(20)])
    test = np.stack([make_copy(make_photo(index), scale=1) for index in range(17, 27)])
    splits = {
        name: Split.from_arrays(images, np.arange(len(images)) % 2, compute_digests(images))
        for name, images in {"train": train, "test": test}.items()
    }
    assert count_shared_examples(Dataset.from_splits(splits, "ab").splits) == {"test": 3}


def test_find_image_copies_among_thousands_finds_the_copies_and_nothing_else():
    photos = [make_photo(index, (32, 32)) for index in range(2000)]
    signatures = compute_signatures(np.stack([make_thumbnail(each) for each in photos + list(map(make_copy, photos))]))
    ids = find_image_copies(signatures, np.zeros(4000, int))
    assert np.mean(ids[:2000] == ids[2000:]) > 0.99
    assert len(set(ids[:2000])) == 2000


def test_find_image_copies_separates_colors_flat_images_and_frames_of_a_fixed_camera():
    rng, pixels = np.random.default_rng(0), np.asarray(make_photo(0).convert("L"))[..., None] // 2
    colored = [pixels + np.uint8(100) * np.eye(3, dtype=np.uint8)[None, None, channel] for channel in range(3)]
    flat = [np.full_like(colored[0], level) for level in (10, 11)]
    frames = [np.asarray(make_photo(1)) ^ rng.integers(4, size=colored[0].shape, dtype=np.uint8) for _ in range(30)]
    assert len(set(find_image_copies(compute_signatures(np.stack(colored + flat + frames)), np.arange(35) % 2))) == 35
