from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal
from PIL import Image

from jaxls.data.image_files import iterate_images
from jaxls.data.images import read_image

COLOR_PIXELS = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
IMAGE = Image.fromarray(COLOR_PIXELS)


def test_iterate_images_finds_images_by_suffix_or_header_and_skips_other_files():
    images = ["A.JPG", "download", "photo.dat", "گربه.png", "deep/er/b.jpeg"]
    for name in [*images, "._A.JPG", ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "@eaDir/a.png"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        IMAGE.save(name, "PNG")
    for name in ("notes.txt", "Thumbs.db", ".DS_Store"):
        Path(name).write_text("BMW and others")
    Path("deep/loop").symlink_to("..")
    assert list(iterate_images(Path())) == list(map(Path, images))
    assert_array_equal(read_image("A.JPG"), COLOR_PIXELS)
