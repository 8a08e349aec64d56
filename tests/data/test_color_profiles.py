import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from photos import make_photo, make_profile
from PIL import Image, ImageCms

from jaxls.data.images import read_image, resize_and_crop
from jaxls.data.random_crops import decode_random_crop
from jaxls.data.rules import CURRENT_RULES, FORMAT_2_RULES
from jaxls.data.sources.registry import load_dataset

SRGB_COLOR, ADOBE_RGB_COLOR = (200, 60, 40), (173, 62, 45)
IMAGE = Image.new("RGB", (16, 16), ADOBE_RGB_COLOR)
# 64 × 32 pixels in Adobe RGB, with that color on the left and black on the right, and EXIF orientation 6.
HEIC_PATH = Path(__file__).parents[1] / "fixtures/photo.heic"


def read_color(path, **options):
    return resize_and_crop(read_image(path, **options), 1, 1)[0, 0]


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (IMAGE, "a.jpg"),
        (IMAGE, "a.tif"),
        (IMAGE, "a.webp"),
        (IMAGE.convert("RGBA"), "a.png"),
        (IMAGE.quantize(), "a.png"),
    ],
)
def test_read_image_with_a_profile_converts_to_srgb(image, name):
    image.save(name, icc_profile=make_profile())
    assert_allclose(read_color(name), SRGB_COLOR, atol=3)
    assert_allclose(read_color(name, color_space="file"), ADOBE_RGB_COLOR, atol=3)


def test_read_image_with_16_bits_and_a_profile_converts_to_srgb():
    tifffile.imwrite("a.tif", 257 * np.asarray(IMAGE, np.uint16), iccprofile=make_profile())
    assert_allclose(read_color("a.tif"), SRGB_COLOR, atol=1)


def test_read_image_with_a_gray_profile_converts_and_keeps_its_transparency():
    Image.fromarray(np.array([[[55, 255], [55, 0]]], np.uint8)).save(
        "a.png", icc_profile=make_profile(b"GRAY", gamma=1)
    )
    assert_allclose(resize_and_crop(read_image("a.png"), 1, 2, 1).ravel(), [128, 255], atol=1)


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), make_profile()[:150], make_profile(b"GRAY")],
    ids=["srgb", "damaged", "other_color_space"],
)
def test_read_image_with_an_srgb_or_unusable_profile_keeps_its_values(profile):
    make_photo(0).save("a.png", icc_profile=profile)
    assert_array_equal(read_image("a.png"), make_photo(0))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(("color_space", "expected"), [("srgb", SRGB_COLOR), ("file", ADOBE_RGB_COLOR)])
def test_decode_random_crop_has_the_color_space_of_the_run(name, color_space, expected):
    IMAGE.save(name, icc_profile=make_profile())
    crop = decode_random_crop(Path(name).read_bytes(), (4, 4), random.Random(0), color_space)
    assert_allclose(crop[0, 0], expected, atol=3)


def test_load_directory_under_each_rule_has_its_own_cached_pixels():
    for index in range(6):
        (directory := Path("photos", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (173, 62, 45 + index)).save(directory / f"{index}.png", icc_profile=make_profile())
    for rules, expected in ((FORMAT_2_RULES, 173), (CURRENT_RULES, 200)):
        assert_allclose(load_dataset("photos", rules=rules).train.read_inputs()[..., 0], expected, atol=1)


def test_read_image_of_a_heic_file_applies_its_orientation_and_profile():
    pixels = np.asarray(read_image(HEIC_PATH, min_side=8))
    assert pixels.shape == (64, 32, 3)
    assert_allclose([pixels[8, 16], pixels[56, 16]], [SRGB_COLOR, (0, 0, 0)], atol=4)


def test_load_directory_reads_heic_files_and_names_a_truncated_one():
    for index in range(4):
        (directory := Path("photos", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        make_photo(index).save(directory / f"{index}.jpg")
    shutil.copy(HEIC_PATH, "photos/a/IMG_0001.HEIC")
    assert sum(split.size for split in load_dataset("photos").splits.values()) == 5
    Path("photos/a/IMG_0001.HEIC").write_bytes(HEIC_PATH.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"cannot read 1 of the images.*IMG_0001\.HEIC"):
        load_dataset("photos")
