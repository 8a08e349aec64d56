import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError


def get_split_sizes(dataset):
    return {name: split.size for name, split in dataset.splits.items()}


def test_load_directory_keeps_images_labels_and_file_names_aligned(write_images):
    write_images("گربه", count=10)
    write_images("سگ", count=5, size=(13, 9))
    Path("photos/README.txt").write_text("pets")
    Path("photos/empty").mkdir()
    write_images(".trash")
    dataset = load_dataset("photos")
    assert dataset.class_names == ("سگ", "گربه")
    assert_array_equal(np.bincount(dataset.test.labels), [1, 2])
    file_names = []
    for split in (dataset.train, dataset.test):
        assert split.input_spec.shape == (8, 8, 3)
        for row, label, image in zip(split.rows, split.labels, split.read_inputs(), strict=True):
            file_names.append(dataset.file_names[row])
            assert Path(file_names[-1]) == Path(dataset.class_names[label], f"{image[4, 4, 0]}.png")
    assert len(set(file_names)) == 15


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["train", "val", "test"], {"train": 10, "validation": 10, "test": 10}),
        (["Training", "Testing", "unlabelled"], {"train": 10, "test": 10}),
        (["training_set", "test_set"], {"train": 10, "test": 10}),
        *(
            (names.split(), {"train": 10, "test": 10})
            for names in ("trainset testset", "mnisttrain mnisttest", "trn tst", "train eval")
        ),
        (["train", "val", "test", "trainval"], {"train": 10, "validation": 10, "test": 10}),
        (["TrainImages", "val_images", "test2017"], {"train": 10, "validation": 10, "test": 10}),
        (["seg_train/seg_train", "seg_test/seg_test"], {"train": 10, "test": 10}),
        (["pets/train/images", "pets/test/images"], {"train": 10, "test": 10}),
        (["train", "valid"], {"train": 10, "test": 10}),
        (["train_val", "test"], {"train": 10, "test": 10}),
        (["train", "val_test"], {"train": 10, "test": 10}),
        (["train_test/train", "train_test/test"], {"train": 10, "test": 10}),
        *(([name], {"train": 8, "test": 2}) for name in ("train", "train_test", "train_val", "val_test")),
    ],
)
def test_load_directory_with_split_directories_recognizes_their_names(splits, expected, write_images):
    write_images(*(f"{split}/{name}" for split in splits for name in ("cat", "dog")))
    dataset = load_dataset("photos")
    assert (dataset.class_names, get_split_sizes(dataset)) == (("cat", "dog"), expected)
    rows = np.concatenate([split.rows for split in dataset.splits.values()])
    assert len(set(rows)) == len(rows)


@pytest.mark.parametrize("pattern", ["{name}/{split}", "{name}/{name}_{split}", "all/{name}/{split}set"])
def test_load_directory_with_splits_inside_classes_uses_them(pattern, write_images):
    for split, count in (("train", 4), ("test", 2)):
        write_images(*(pattern.format(name=name, split=split) for name in ("cat", "dog")), count=count)
    dataset = load_dataset("photos")
    assert (dataset.class_names, get_split_sizes(dataset)) == (("cat", "dog"), {"train": 8, "test": 4})
    assert all("test" in dataset.file_names[row] for row in dataset.test.rows)


@pytest.mark.parametrize("name", ["test", "test/test", "test/unknown"])
def test_load_directory_with_unlabeled_test_images_ignores_and_reports_them(name, write_images):
    write_images("train/cat", "train/dog", name)
    dataset = load_dataset("photos")
    assert (get_split_sizes(dataset), dataset.notes) == (
        {"train": 8, "test": 2},
        ("Ignored unlabeled split: photos/test",),
    )


def test_load_directory_with_runs_and_virtual_environments_ignores_them(write_images):
    write_images("cat", "dog", "venv/lib")
    Path("photos/venv/pyvenv.cfg").touch()
    for run in ("runs/first", "test", "cat/run"):
        Path("photos", run, "checkpoints").mkdir(parents=True)
        Path("photos", run, "run.json").write_text("{}")
        Image.new("RGB", (8, 8)).save(f"photos/{run}/curves.png")
    dataset = load_dataset("photos")
    assert (dataset.class_names, get_split_sizes(dataset)) == (("cat", "dog"), {"train": 8, "test": 2})


def test_load_directory_with_duplicates_and_no_splits_keeps_them_in_one_split(write_images):
    write_images("cat", "dog", count=30)
    for path in list(Path("photos").rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    dataset = load_dataset("photos").with_validation(0.25)
    assert get_split_sizes(dataset) == {"train": 72, "validation": 24, "test": 24}
    assert sum(len(np.unique(split.read_inputs(), axis=0)) for split in dataset.splits.values()) == 60


def test_load_directory_with_duplicates_of_held_out_images_drops_and_counts_them(write_images):
    write_images("train/cat", "train/dog", "val/cat", "test/cat")
    for source, target in (("test/cat/0", "train/dog"), ("val/cat/0", "train/cat"), ("test/cat/1", "val/cat")):
        shutil.copy(f"photos/{source}.png", f"photos/{target}/copy.png")
    dataset = load_dataset("photos")
    assert get_split_sizes(dataset) == {"train": 10, "validation": 5, "test": 5}
    assert [note.rpartition(": ")[2] for note in dataset.notes] == ["1 of 6", "2 of 12"]
    shutil.copytree("photos/train/dog", "photos/test/dog")
    with pytest.raises(InputError, match="leaves no training example of these classes: dog"):
        load_dataset("photos")


@pytest.mark.parametrize(
    ("names", "table"),
    [
        (["train_images", "test_images"], "train.csv"),
        (["images_part_1", "images_part_2"], "metadata.csv"),
        (["train/a", "train/b", "val/images"], "val/annotations.txt"),
    ],
)
def test_load_directory_with_labels_in_a_table_raises(names, table, write_images):
    write_images(*names)
    Path("photos", table).touch()
    with pytest.raises(InputError, match=Path(table).name):
        load_dataset("photos")


@pytest.mark.parametrize(
    "names",
    [
        ("car", "train"),
        ("bullet_train", "test_tube"),
        ("2", "10", "b"),
        ("invalid", "valid"),
        ("test1", "test2"),
        ("contest", "oval", "strain"),
        ("drawings", "photos"),
    ],
)
def test_load_directory_with_class_names_that_resemble_splits_reads_them_as_classes(names, write_images):
    write_images(*names)
    Path("photos/labels.csv").touch()
    assert load_dataset("photos").class_names == names


def test_load_directory_with_one_generically_named_test_class_reads_it_as_a_class(write_images):
    write_images("train/valid", "train/invalid", "test/valid")
    assert get_split_sizes(load_dataset("photos")) == {"train": 10, "test": 5}


def test_load_directory_with_a_png_duplicate_of_a_large_jpeg_keeps_both_in_one_split():
    for index in range(20):
        (path := Path("photos", "ab"[index % 2], f"{index}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((64, 64), 50).save(path)
        Image.open(path).save(path.with_suffix(".png"))
    dataset = load_dataset("photos", side=8)
    stems = [{Path(dataset.file_names[row]).stem for row in split.rows} for split in dataset.splits.values()]
    assert list(map(len, stems)) == [16, 4]


def test_load_directory_with_an_nfd_name_and_a_class_missing_from_test_matches_the_class(write_images):
    write_images("train/bar", "train/café", unicodedata.normalize("NFD", "test/café"))
    assert_array_equal(load_dataset("photos").test.labels, [1] * 5)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["."], "photos contains images but no class directories"),
        (["cat"], "at least 2 classes"),
        (["train", "test"], "train looks like a split, so it must contain a directory of images for each class"),
        (["trainset", "testset"], "trainset looks like a split"),
        (["cat_train", "cat_test", "dog_train", "dog_test"], "cat_train looks like a split"),
        (["images", "masks"], "masks beside images"),
        (["a/train", "b/test"], "test split has a class"),
        (["cat", "dog", "test"], "test looks like a split, but photos has no train directory"),
        (["train/cat", "train/dog", "val"], "val looks like a split"),
        (["cat/train", "cat/test", "dog"], "dog/0.png is in no split"),
        (["cat/a/train", "cat/a/test", "dog/a/train"], "cat/a contains splits that would all be trained on"),
        ([f"{v}/{s}/{c}" for v in ("v1", "v2") for s in ("train", "test") for c in "ab"], "v1 looks like a complete"),
        (["bullet_train/a", "test_tube/a", "car"], "bullet_train is a split or a class"),
        (["train/cat", "train/dog", "test/dogs"], "test split has a class .* 'dogs'; did you mean 'dog'"),
        (["val/cat", "test/cat"], "no train directory"),
        (["train/cat", "val/cat", "valid/cat"], "name the same split"),
        (["train/steam", "train/diesel", "car"], "train is a split or a class"),
    ],
)
def test_load_directory_with_an_invalid_or_ambiguous_layout_raises(names, message, write_images):
    write_images(*names, count=1)
    with pytest.raises(InputError, match=message):
        load_dataset("photos")
