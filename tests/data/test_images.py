import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from jaxls.data.images import SizePolicy, read_image, resize_and_crop
from jaxls.data.pixel_range import fit_pixel_range

COLOR_PIXELS = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
GRAY_PIXELS = COLOR_PIXELS[..., 0]
IMAGE = Image.fromarray(COLOR_PIXELS)


def save_and_load(image, name, **options):
    image.save(name, **options)
    return resize_and_crop(read_image(name), 48, 64)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (IMAGE.quantize(), "a.png"),
        (IMAGE.quantize(), "a.gif"),
        (IMAGE.convert("RGBA"), "a.png"),
        (IMAGE.convert("CMYK"), "a.jpg"),
        (IMAGE.convert("CMYK"), "a.tif"),
        (IMAGE, "a.bmp"),
    ],
)
def test_read_image_in_any_color_mode_gives_the_same_pixels(image, name):
    assert_allclose(save_and_load(image, name).astype(int), COLOR_PIXELS, atol=2)


@pytest.mark.parametrize(
    ("levels", "name"),
    [
        (GRAY_PIXELS, "a.png"),
        (np.dstack([GRAY_PIXELS, np.full_like(GRAY_PIXELS, 255)]), "a.png"),
        *((GRAY_PIXELS.astype(np.uint16) * 257, name) for name in ("a.png", "a.tif", "a.pgm")),
        ((GRAY_PIXELS.astype(np.uint16) * 257).astype(">u2"), "a.tif"),
        (GRAY_PIXELS / np.float32(255), "a.tif"),
    ],
)
def test_read_image_at_any_grayscale_depth_gives_the_same_pixels(levels, name):
    assert_array_equal(save_and_load(Image.fromarray(levels), name), np.dstack([GRAY_PIXELS] * 3))


def write_color_png(path, values):
    """Pillow cannot write 16-bit color."""

    def make_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 64, 48, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(make_chunk, chunks)))


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize(
    "write_file",
    [
        lambda path, values: Image.fromarray(values[..., 0]).save(path, "PNG"),
        write_color_png,
        tifffile.imwrite,
        lambda path, values: tifffile.imwrite(path, values, byteorder=">"),
        lambda path, values: tifffile.imwrite(path, values, compression="zlib"),
        lambda path, values: tifffile.imwrite(
            path, np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate"
        ),
    ],
    ids=["gray_png", "color_png", "tiff", "big_endian_tiff", "compressed_tiff", "planar_tiff"],
)
def test_read_image_of_a_16_bit_file_keeps_all_levels(write_file, bits):
    write_file("image", (COLOR_PIXELS * ((2**bits - 1) / 255)).round().astype(np.uint16))
    image = read_image("image")
    pixels = resize_and_crop(image, 48, 64, pixel_range=fit_pixel_range(image.values.min(), image.values.max()))
    assert_array_equal(pixels, COLOR_PIXELS if image.values.shape[-1] == 3 else np.dstack([GRAY_PIXELS] * 3))


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path, values: Path(path).write_bytes(b"P6 64 48 65535\n" + values.astype(">u2").tobytes()),
        lambda path, values: tifffile.imwrite(
            path, np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate", compression="zlib"
        ),
    ],
    ids=["ppm", "compressed_planar_tiff"],
)
def test_read_image_of_a_layout_that_pillow_truncates_raises_unless_it_uses_the_full_range(write_file):
    write_file("image", COLOR_PIXELS * np.uint16(257))
    assert_array_equal(resize_and_crop(read_image("image"), 48, 64), COLOR_PIXELS)
    write_file("image", COLOR_PIXELS * np.uint16(4))
    with pytest.raises(ValueError, match="12 bits or fewer"):
        read_image("image")


def test_fit_image_with_12_bits_and_an_8_bit_range_raises():
    with pytest.raises(ValueError, match="training images have 8 bits"):
        save_and_load(Image.fromarray(GRAY_PIXELS * np.uint16(16)), "a.png")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_read_image_of_a_white_is_zero_tiff_is_not_inverted(dtype, compression):
    inverted = (255 - GRAY_PIXELS).astype(dtype) * (np.iinfo(dtype).max // 255)
    tifffile.imwrite("a.tif", inverted, photometric="miniswhite", compression=compression)
    assert_array_equal(resize_and_crop(read_image("a.tif"), 48, 64, 1)[..., 0], GRAY_PIXELS)


@pytest.mark.parametrize(
    "orientation", [struct.pack("<HHIHH", 274, 3, 1, 6, 0), struct.pack("<HHI4s", 274, 2, 2, b"6")]
)
def test_read_image_with_a_mistyped_exif_tag_applies_the_orientation(orientation):
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    pixels = save_and_load(IMAGE.transpose(Image.Transpose.ROTATE_90), "a.jpg", exif=exif, subsampling=0)
    assert_allclose(pixels.astype(int), COLOR_PIXELS, atol=4)


def test_read_image_with_floats_above_1_raises():
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        save_and_load(Image.fromarray(GRAY_PIXELS.astype(np.float32)), "a.tif")


def test_fit_image_with_transparency_composites_onto_white():
    assert (save_and_load(Image.new("RGBA", (64, 48), (255, 0, 0, 0)), "a.png") == 255).all()
    assert (save_and_load(Image.new("P", (64, 48)), "a.png", transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize(("orientation", "transpose"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_read_image_with_an_exif_orientation_applies_it(name, orientation, transpose):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = save_and_load(IMAGE.transpose(Image.Transpose[transpose]), name, exif=exif, subsampling=0)
    assert_allclose(pixels.astype(int), COLOR_PIXELS, atol=4)


def test_fit_image_to_another_aspect_ratio_crops_the_center():
    assert_array_equal(resize_and_crop(IMAGE, 48, 48), COLOR_PIXELS[:, 8:56])
    assert_array_equal(resize_and_crop(IMAGE, 24, 24)[4::8, 8::8], COLOR_PIXELS[8::16, 24:56:16])


def test_read_image_of_a_large_jpeg_reduces_it_to_at_least_twice_min_side():
    IMAGE.resize((640, 480)).save("a.jpg")
    assert read_image("a.jpg", min_side=50).size == (160, 120)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(20, 60), (20, 60), (500, 500)], (20, 60)),
        ([(30, 40), (90, 50), (60, 70)], (50, 50)),
        ([(480, 640)], (224, 224)),
    ],
)
def test_select_size_without_a_side_follows_the_data(sizes, expected):
    assert SizePolicy().select_size(sizes) == expected
    assert SizePolicy(300).select_size(sizes) == (300, 300)
