from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxls.data.sources.arrays import load_arrays
from jaxls.data.sources.registry import find_input_kind, load_dataset
from jaxls.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(17, 6, 8, 3), dtype=np.uint8)
LABELS = np.arange(17) % 3
VECTORS = np.random.default_rng(0).normal(size=(17, 8))


def save_and_load(x=IMAGES, y=LABELS, side=None, **overrides):
    arrays = {"x_train": x[:15], "y_train": y[:15], "x_test": x[15:], "y_test": y[1:3]} | overrides
    np.savez("set.npz", **{name: array for name, array in arrays.items() if array is not None})
    return load_dataset("set.npz", side=side)


@pytest.mark.parametrize(
    "x",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES / 255,
        (IMAGES / 255).astype(np.float16).transpose(0, 3, 1, 2),
        IMAGES.astype(np.float32),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.uint16) * 257,
        IMAGES.astype(np.uint16),
        (IMAGES * (4095 / 255)).round().astype(np.int32),
        np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], -1),
    ],
)
def test_load_npz_with_any_image_format_gives_the_same_pixels(x):
    dataset = save_and_load(x)
    assert_array_equal(dataset.train.read_inputs(), IMAGES[:15], strict=True)
    assert_array_equal(dataset.test.read_inputs(), IMAGES[15:], strict=True)


@pytest.mark.parametrize("x", [IMAGES[..., 0], IMAGES[..., :1], IMAGES[:, None, ..., 0]])
def test_load_npz_with_grayscale_in_any_layout_gives_one_channel(x):
    assert_array_equal(save_and_load(x, LABELS.astype(np.uint8)).train.read_inputs(), IMAGES[:15, ..., :1], strict=True)


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (LABELS[:, None], "0 1 2"),
        (LABELS.astype(np.float32), "0 1 2"),
        (np.eye(3)[LABELS], "0 1 2"),
        (np.eye(3, dtype=bool)[LABELS], "0 1 2"),
        (LABELS + 1, "1 2 3"),
        (LABELS + 9, "9 10 11"),
        (np.array(["اسب", "سگ", "گربه"])[LABELS], "اسب سگ گربه"),
        (np.array([b"ant", b"bee", b"cow"])[LABELS], "ant bee cow"),
    ],
)
def test_load_npz_with_any_label_format_and_a_class_missing_from_test_gives_the_same_indices(y, names):
    dataset = save_and_load(y=y)
    assert dataset.class_names == tuple(names.split())
    assert_array_equal(dataset.train.labels, LABELS[:15])
    assert_array_equal(dataset.test.labels, [1, 2])


def test_load_npz_without_a_test_split_uses_the_validation_split():
    dataset = save_and_load(x_test=None, y_test=None, X_val=IMAGES[15:], Y_val=LABELS[:2])
    assert (dataset.train.size, dataset.validation, dataset.test.size) == (15, None, 2)


@pytest.mark.parametrize(("scale", "dtype", "expected"), [(4, np.uint16, 0), (1, np.uint8, 1), (1, np.float32, 1)])
def test_load_npz_with_dark_test_images_uses_the_training_range(scale, dtype, expected):
    dataset = save_and_load(scale * IMAGES.astype(dtype), x_test=(IMAGES[15:] % 2).astype(dtype))
    assert dataset.test.read_inputs().max() == expected


def test_load_npz_with_duplicates_of_test_images_drops_them_from_training():
    dataset = save_and_load(x_test=IMAGES[1:3])
    assert dataset.train.rows.tolist() == [0, *range(3, 15)]


@pytest.mark.parametrize("channels", [1, 3])
def test_load_npz_with_another_side_keeps_channels_and_order(channels):
    assert_array_equal(
        save_and_load(IMAGES[..., :channels], side=6).test.read_inputs(), IMAGES[15:, :, 1:7, :channels], strict=True
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES / 127.5 - 1}, r"x_train has range \[-1, 1\]"),
        ({"x": IMAGES / 250}, r"x_train has range \[0, 1.02\]"),
        ({"x": np.where(IMAGES == 7, np.nan, IMAGES)}, "nan"),
        ({"x": IMAGES[:, 0, 0, 0]}, r"must be \(N, H, W\)"),
        ({"x": np.where(VECTORS[2, 1] == VECTORS, np.nan, VECTORS)}, r"x_train\[2, 1\] is nan"),
        ({"x": IMAGES[:, :3]}, "axis of its 1 or 3 channels is ambiguous"),
        ({"x": IMAGES[..., [0, 1, 2, 0]]}, "fourth channel"),
        ({"x_test": IMAGES[:2, :5]}, "x_test has image shape"),
        ({"y_test": None}, "requires both x_test and y_test; it has .*x_test"),
        ({"valid_set": IMAGES}, "valid_set, which looks like a held-out split"),
        ({"y_test": LABELS[:3]}, "2 images and y_test has 3 labels"),
        ({"y_test": np.array([1, 3])}, "y_test has a class that is not in the training data"),
        ({"y": np.eye(3)[LABELS] * 0.9 + 0.1 / 3}, "not one-hot"),
        ({"y": LABELS / 2}, "non-integer"),
        ({"y": 2 * LABELS - 1}, "unlabeled"),
        ({"y": LABELS.astype(object)}, "Python objects"),
    ],
)
def test_load_npz_with_invalid_or_ambiguous_arrays_raises(arrays, message):
    with pytest.raises(InputError, match=message):
        save_and_load(**arrays)


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-100], lambda content: content[:500] + b"??" + content[502:]]
)
def test_load_npz_with_a_damaged_file_raises(damage):
    save_and_load()
    Path("set.npz").write_bytes(damage(Path("set.npz").read_bytes()))
    with pytest.raises(InputError, match=r"not a valid \.npz"):
        load_dataset("set.npz")


@pytest.mark.parametrize(
    "keys",
    [
        "train_images train_labels test_images test_labels",
        "trainX trainY validX validY",
        "train_set_x train_set_y test_set_x test_set_y",
        "data target data_test target_test",
    ],
)
def test_load_npz_with_other_usual_keys_finds_the_splits(keys):
    np.savez("set.npz", **dict(zip(keys.split(), (IMAGES[:15], LABELS[:15], IMAGES[15:], LABELS[15:]), strict=True)))
    assert_array_equal(load_dataset("set.npz").test.read_inputs(), IMAGES[15:])
    assert find_input_kind("set.npz") == "image"


def test_load_arrays_with_two_candidate_inputs_names_both():
    with pytest.raises(InputError, match="has images, features; rename one to x_train"):
        load_arrays({"images": IMAGES, "features": VECTORS, "labels": LABELS})


def test_load_npz_with_vectors_gives_float32_and_drops_duplicates_of_test_rows():
    dataset = save_and_load(VECTORS, x_test=VECTORS[1:3])
    assert find_input_kind("set.npz") == "vector"
    assert_array_equal(dataset.train.read_inputs(), np.delete(VECTORS[:15], [1, 2], 0).astype(np.float32), strict=True)
    assert "Examples: 13 train, 2 test" in dataset.describe()


def test_load_arrays_with_vectors_that_are_equal_by_chance_keeps_them():
    bits = np.random.default_rng(0).integers(2, size=(200, 3))
    dataset = load_arrays({"x": bits[:150], "y": bits[:150, 0], "x_test": bits[150:], "y_test": bits[150:, 0]})
    assert dataset.train.size == 150


def test_load_arrays_with_object_labels_as_pandas_gives_them_reads_strings():
    assert load_arrays({"x": VECTORS, "y": np.array(["a", "b", "c"], object)[LABELS]}).class_names == ("a", "b", "c")
