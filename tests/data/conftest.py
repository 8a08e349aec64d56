import hashlib
from pathlib import Path

import pytest
from PIL import Image


def _write_images(*names, count=5, size=(8, 8), get_color=None):
    """Writes solid-color images under photos/. By default red is the image's index, and green and blue hash `name`."""
    for name in names:
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        green, blue = hashlib.sha256(name.encode()).digest()[:2]
        for index in range(count):
            pixel = get_color(index) if get_color else (index, green, blue)
            Image.new("RGB", size, pixel).save(f"photos/{name}/{index}.png")


@pytest.fixture
def write_images():
    return _write_images
