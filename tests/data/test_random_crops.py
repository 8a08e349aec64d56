import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from sklearn.datasets import load_sample_image

from jaxls.data import random_crops
from jaxls.data.random_crops import decode_random_crop, sample_crop_box

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((203, 151))


def encode_image(image, image_format="JPEG", orientation=1, **options):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(buffer, image_format, exif=exif, **options)
    return buffer.getvalue()


def compute_reference_crop(content, size, seed):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    box = sample_crop_box(*image.size, random.Random(seed))
    return np.asarray(image.crop(box).resize(size[::-1], Image.Resampling.BILINEAR), int)


def test_sample_crop_box_has_the_distribution_of_torchvision():
    rng = random.Random(0)
    left, top, right, bottom = np.array([sample_crop_box(500, 375, rng) for _ in range(20_000)]).T
    areas, log_ratios = (right - left) * (bottom - top) / (500 * 375), np.log((right - left) / (bottom - top))
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 500, 375)
    assert (areas.min(), areas.max()) == pytest.approx((0.08, 1), abs=0.01)
    assert (log_ratios.min(), log_ratios.max()) == pytest.approx(np.log([3 / 4, 4 / 3]), abs=0.01)
    # The means of 200,000 boxes from torchvision 0.29's RandomResizedCrop.
    assert (areas.mean(), log_ratios.mean()) == pytest.approx((0.432, 0.031), abs=0.005)
    assert ((left + right).mean(), (top + bottom).mean()) == pytest.approx((500, 375), abs=3)


@pytest.mark.parametrize(("size", "expected_box"), [((3000, 30), (1480, 0, 1520, 30)), ((1, 1), (0, 0, 1, 1))])
def test_sample_crop_box_without_a_fitting_sample_returns_the_center(size, expected_box):
    assert sample_crop_box(*size, random.Random(0)) == expected_box


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"subsampling": 0}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"orientation": 6}),
        ("L", {}),
        ("CMYK", {}),
        ("P", {"image_format": "PNG"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("use_simd", [True, False])
def test_decode_random_crop_matches_cropping_the_fully_decoded_image(monkeypatch, mode, options, use_simd):
    if not use_simd:
        monkeypatch.setattr(random_crops, "cykooz_resizer", None)
    content = encode_image(PHOTO.convert(mode), **options)
    for seed in range(6):
        crop = decode_random_crop(content, (96, 112), random.Random(seed))
        assert np.abs(crop - compute_reference_crop(content, (96, 112), seed)).max() <= use_simd


def test_decode_random_crop_of_large_jpeg_is_close_to_the_full_size_result():
    content = encode_image(PHOTO.resize((1003, 751)))
    for seed in range(6):
        crop = decode_random_crop(content, (64, 64), random.Random(seed))
        assert np.abs(crop - compute_reference_crop(content, (64, 64), seed)).mean() < 4
