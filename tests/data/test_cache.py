import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from jaxls.data.sources import labeled_files
from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError


def test_decode_gives_one_channel_only_if_every_image_is_grayscale(write_images):
    write_images("a", count=130, get_color=lambda index: (index // 2,) * 3)
    write_images("b", count=130, get_color=lambda index: (100 + index // 2,) * 3)
    train = load_dataset("photos", side=4).train
    assert train.input_spec.shape == (4, 4, 1)
    assert_array_equal(train.read_inputs().mean((1, 2, 3)) // 100, train.labels)
    write_images("b", count=1)
    assert load_dataset("photos", side=4).train.input_spec.shape == (4, 4, 3)


def test_decode_with_unreadable_images_names_all_in_one_error(monkeypatch, write_images):
    write_images("train/a", "train/b", "test/a")
    Image.effect_noise((20, 20), 50).save("intact.png")
    truncated = Path("intact.png").read_bytes()[:200]
    invalid_files = {
        "train/a/truncated.png": truncated,
        "train/a/truncated": truncated,
        "train/b/empty.jpg": b"",
        "test/a/phone.HEIC": b"ftypheic",
    }
    for name, content in invalid_files.items():
        Path("photos", name).write_bytes(content)
    Path("photos/train/b/link.jpg").symlink_to("missing")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    Image.new("L", (40, 25)).save("photos/train/b/at_limit.png")
    for name in ("huge.png", "huge"):
        Image.new("L", (40, 26)).save(f"photos/train/b/{name}", "PNG")
    with pytest.raises(InputError, match="cannot read 7 of the images") as error_info:
        load_dataset("photos")
    for text in [
        *(f"{name} (" for name in invalid_files),
        "link.jpg (No such file",
        "huge.png (over the limit of 1,000 pixels)",
    ]:
        assert text in str(error_info.value)
    assert {path.suffix for path in Path("data/decoded").iterdir()} <= {".lock"}


def test_cache_on_a_second_load_decodes_nothing(monkeypatch, write_images):
    write_images("a", "b")
    first = load_dataset("photos")
    monkeypatch.setattr(labeled_files, "read_image", None)
    assert load_dataset("photos").compute_fingerprints() == first.compute_fingerprints()
    with pytest.raises(InputError, match="cannot read 10"):
        load_dataset("photos", side=4)


def test_cache_after_a_file_change_with_the_same_size_and_mtime_is_invalidated(write_images):
    write_images("train/a", "train/b", "test/a")
    for level in (1, 2):
        Image.new("RGB", (8, 8), (level, 0, 0)).save(path := "photos/test/a/0.png", "BMP")
        os.utime(path, (0, 0))
        assert load_dataset("photos").test.read_inputs(0)[0, 0, 0] == level


def test_cache_after_a_class_rename_or_a_deleted_index_is_rebuilt(write_images):
    write_images("train/a", get_color=lambda index: (1, 0, 0))
    write_images("train/b", "test/a", get_color=lambda index: (2, index, 0), count=1)
    write_images("test/a", count=1)
    load_dataset("photos")
    next(Path("data/decoded").glob("*-index.npz")).unlink()
    assert load_dataset("photos").train.read_inputs(0)[0, 0, 0] == 1
    for split in ("train", "test"):
        shutil.move(f"photos/{split}/a", f"photos/{split}/c")
    assert load_dataset("photos").train.read_inputs(0)[0, 0, 0] == 2


@pytest.mark.parametrize("pattern", ["*.npy", "*.npz"])
@pytest.mark.parametrize(("length", "padding"), [(0, 0), (300, 0), (20, 5000)])
def test_cache_with_a_truncated_entry_rebuilds_it(pattern, length, padding, write_images):
    write_images("a", "b")
    expected = load_dataset("photos").train.read_inputs()
    path = next(Path("data/decoded").glob(pattern))
    path.write_bytes(path.read_bytes()[:length] + bytes(padding))
    assert_array_equal(load_dataset("photos").train.read_inputs(), expected)


def test_cache_with_a_zeroed_entry_names_it_and_then_rebuilds_it(write_images):
    write_images("a", "b")
    expected = load_dataset("photos").train.read_inputs()
    path = next(Path("data/decoded").glob("*.npy"))
    path.write_bytes(path.read_bytes()[:-900] + bytes(900))
    with pytest.raises(InputError, match=f"{path.name} was damaged"):
        load_dataset("photos").train.read_inputs()
    assert_array_equal(load_dataset("photos").train.read_inputs(), expected)


def test_cache_over_its_limit_evicts_old_entries_and_keeps_unrelated_and_open_files_readable(monkeypatch, write_images):
    monkeypatch.setenv("JAXLS_CACHE_GB", "0.00004")  # one entry of about 32 pixels
    write_images("a", "b")
    first = load_dataset("photos", side=30)
    Path("data/decoded/notes.npy").write_bytes(bytes(50_000))
    for side in (31, 32, 33):
        load_dataset("photos", side=side)
    sides = [np.load(path).shape[1] for path in Path("data/decoded").glob("*.npy") if path.stem != "notes"]
    assert (sorted(sides), Path("data/decoded/notes.npy").exists()) == ([32, 33], True)
    assert first.train.read_inputs().shape == (8, 30, 30, 3)


def test_decode_with_thousands_of_unreadable_images_gives_a_short_error_and_a_file(write_images):
    write_images("a", "b")
    for index in range(2000):
        Path(f"photos/a/broken{index}.jpg").touch()
    with pytest.raises(InputError, match="cannot read 2,000 of the images") as error_info:
        load_dataset("photos")
    assert len(str(error_info.value)) < 1000
    assert len(Path(str(error_info.value).split()[-1]).read_text().splitlines()) == 2000


def test_decode_with_10_bit_files_fits_the_range_to_the_training_split():
    levels = np.arange(64, dtype=np.uint16).reshape(8, 8)
    with_hot_pixel = np.where(levels == 0, 65_535, levels)
    for name, values in (
        ("train/a", 16 * levels),
        ("train/b", with_hot_pixel),
        ("test/a", 2 * levels),
        ("test/b", 999 * levels),
    ):
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(values).save(f"photos/{name}/0.png")
    dataset = load_dataset("photos")
    assert dataset.pixel_range == (0, 1023)
    assert dataset.train.read_inputs()[:, -1, -1, 0].tolist() == [251, 16]
    assert dataset.test.read_inputs().max((1, 2, 3)).tolist() == [31, 255]


def test_cache_is_in_data_dir_unless_it_is_remote(monkeypatch, write_images):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: "home")
    write_images("a", "b")
    load_dataset("photos", "new")
    assert (Path("new/decoded").is_dir(), Path("home").exists()) == (True, False)
    monkeypatch.setattr("jaxls.files.is_remote", lambda path: os.fspath(path) == "bucket")
    load_dataset("photos", "bucket")
    assert (Path("home/decoded").is_dir(), Path("bucket").exists()) == (True, False)


def test_decode_with_stretch_keeps_the_whole_image_in_its_own_cache_entry(write_images):
    write_images("a", "b", size=(24, 8))
    for path in Path("photos").rglob("*.png"):
        with Image.open(path) as image:
            image.paste("white", (0, 0, 4, 8))
            image.save(path)
    cropped, stretched = (load_dataset("photos", side=8, crop=crop).train for crop in ("center", "stretch"))
    assert cropped.read_inputs()[:, :, 0, 0].max() < 10
    assert stretched.read_inputs()[:, :, 0, 0].min() > 200
