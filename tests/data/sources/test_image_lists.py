from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxls.data.sources.registry import find_input_kind, load_dataset
from jaxls.errors import InputError

CLASS_NAMES = ("cat", "dog")


def write_list(path, header, pattern, count=10):
    rows = [
        pattern.format(id=index, name=CLASS_NAMES[index % 2], one_hot=("1,0", "0,1")[index % 2])
        for index in range(count)
    ]
    Path("photos", path).write_text("\n".join([header, *rows]))


def assert_labels_match_pixels(split):
    """An image's red value is its index, whose parity is its class."""
    assert (split.read_inputs()[:, 0, 0, 0] % 2).tolist() == split.labels.tolist()


@pytest.mark.parametrize("name", ["photos", "photos/train.csv"])
@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("image_id,label", "{id}.png,{name}"),
        ("id,breed", "{id},{name}"),
        ("", "train_images/{id}.png {name}"),
        (",kind,file", "{id},{name},C:\\data\\train_images\\{id}.png"),
        ("Pets\n\nimage_name;age;target", "{id};4,5;{name}"),
        ("filename, cat, dog", "{id}.jpg, {one_hot}"),
    ],
)
def test_load_image_list_in_any_form_labels_the_training_images(name, header, pattern, write_images):
    write_images("train_images", "test_images", "train_masks", count=10)
    write_list("train.csv", header, pattern)
    write_list("sample_submission.csv", "id,label", "{id},cat")
    dataset = load_dataset(name)
    assert (find_input_kind(name), dataset.class_names, dataset.test.size) == ("image", CLASS_NAMES, 2)
    pool = dataset.merge_test().train
    assert pool.get_names() == [str(Path(f"train_images/{index}.png")) for index in range(10)]
    assert_labels_match_pixels(pool)
    assert name != "photos" or "Ignored unlabeled images: 10 in test_images, 10 in train_masks" in dataset.notes


@pytest.mark.parametrize("pattern", ["{split}.csv", "{split}/metadata.csv"])
def test_load_directory_with_a_list_for_each_split_uses_that_split(pattern, write_images):
    write_images("train", "test", count=10)
    write_list(pattern.format(split="train"), "file_name,label", "{id}.png,{name}")
    write_list(pattern.format(split="test"), "file_name,label", "{id}.png,{name}", count=4)
    dataset = load_dataset("photos")
    assert (dataset.train.size, dataset.test.get_names()) == (
        10,
        [str(Path(f"test/{index}.png")) for index in range(4)],
    )
    assert_labels_match_pixels(dataset.test)


def test_load_image_list_that_spans_split_directories_keeps_them_apart(write_images):
    write_images("train", "val", count=4)
    write_list("labels.csv", "path,label", "train/{id}.png,{name}\nval/{id}.png,{name}", count=4)
    assert {Path(name).parent.name for name in load_dataset("photos").test.get_names()} == {"val"}


def test_load_image_list_whose_ids_lost_their_zeros_finds_the_files():
    Path("photos").mkdir()
    for index in range(10):
        Image.new("RGB", (4, 4), (index, 0, 0)).save(f"photos/{index:05}.png")
    write_list("labels.csv", "id,label", "{id},{name}")
    assert_labels_match_pixels(load_dataset("photos").train)


@pytest.mark.parametrize(
    ("directory", "table", "header", "pattern"),
    [
        ("val/images", "val/val_annotations.txt", "", "{id}.png\t{name}\t0\t0\t7\t7"),
        ("test", "Test.csv", "Width,Kind,Path", "8,{name},test/{id}.png"),
    ],
)
def test_load_directory_with_annotations_of_a_flat_split_labels_it(directory, table, header, pattern, write_images):
    write_images("train/cat", "train/dog", directory)
    write_list(table, header, pattern, count=5)
    dataset = load_dataset("photos")
    assert (dataset.class_names, dataset.train.size, dataset.test.size) == (CLASS_NAMES, 10, 5)
    assert_labels_match_pixels(dataset.test)


@pytest.mark.parametrize(
    ("header", "pattern"),
    [("id,width", "{id},8"), ("id,label", "{id},"), ("image,class,probability", "{id}.png,{name},0.9")],
)
def test_load_directory_with_a_test_table_without_true_labels_ignores_that_split(header, pattern, write_images):
    write_images("train/cat", "train/dog", "test")
    write_list("test.csv", header, pattern, count=5)
    assert not load_dataset("photos").has_own_test


def test_load_directory_with_classes_and_a_list_uses_the_list_only_on_request(write_images):
    write_images("a", "b")
    write_list("labels.csv", "file,label", "a/{id}.png,{name}", count=5)
    dataset = load_dataset("photos")
    assert (dataset.class_names, np.char.find(dataset.notes, "labels.csv").min() > 0) == (("a", "b"), True)
    assert load_dataset("photos", label_column="label").class_names == CLASS_NAMES


@pytest.mark.parametrize(
    ("header", "pattern", "message"),
    [
        ("file,kind,size", "a/{id}.png,{name},{name}s", "set --label_column to one of size, kind"),
        ("left,right,label", "a/{id}.png,b/{id}.png,{name}", "set --file_column to one of left, right"),
        ("file,label\na/gone.png,cat", "a/{id}.png,{name}", r"1 rows .* a/gone.png \(matches no image\)"),
        ("file,label", "{id}.png,{name}", r"0.png \(matches photos/a/0.png and photos/b/0.png\)"),
        ("file,label\na/0.png,dog", "a/{id}.png,{name}", "several labels to one image: photos/a/0.png"),
        ("file,label", "x{id}.png,{name}", "none of them is under photos"),
    ],
)
def test_load_image_list_that_is_invalid_or_ambiguous_raises(header, pattern, message, write_images):
    write_images("a", "b")
    write_list("labels.csv", header, pattern, count=5)
    with pytest.raises(InputError, match=message):
        load_dataset("photos/labels.csv")


def test_list_with_a_repeating_id_keeps_its_images_in_one_split(write_images):
    write_images("images", count=30, get_color=lambda index: (8 * index, 255 - 8 * index, index * 77 % 256))
    rows = "".join(f"images/{index}.png,p{index % 10},{index % 2}\n" for index in range(30))
    Path("photos/labels.csv").write_text("file,patient_id,label\n" + rows)
    dataset = load_dataset("photos/labels.csv")
    assert "Group column: patient_id" in dataset.notes
    assert not set(dataset.train.rows % 10) & set(dataset.test.rows % 10)
