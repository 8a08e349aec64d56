"""Finds the image files in a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from jaxls.data.images import FORMATS, open_image

# Includes formats that Pillow cannot read, so that such photos are reported and not silently skipped.
_IMAGE_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".dng", ".cr2", ".nef", ".arw"} | {
    suffix for suffix, image_format in Image.registered_extensions().items() if image_format in FORMATS
}
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")
# The images that a run writes beside its run.json.
_RUN_FIGURES = ("curves.png", "soft_labels.png")


def iterate_images(directory: Path) -> Iterator[Path]:
    """Yields the images under `directory`, recursively and in a deterministic order.

    Hidden files, other file types, virtual environments and the figures of runs are skipped.
    """
    visited_paths = set()
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths or "pyvenv.cfg" in names:  # symlinks may form a cycle
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        skipped_names = _RUN_FIGURES if "run.json" in names else ()
        parent_path = Path(parent)
        for name in sorted(names):
            if (
                is_visible(name)
                and name not in skipped_names
                and (has_image_suffix(name) or is_image(parent_path / name))
            ):
                yield parent_path / name


def list_image_directories(directory: Path) -> list[Path]:
    """Returns the sorted subdirectories of `directory` that contain an image at any depth."""
    with os.scandir(directory) as entries:
        paths = sorted(Path(entry.path) for entry in entries if is_visible(entry.name) and entry.is_dir())
    return [path for path in paths if any(iterate_images(path))]


def is_visible(name: str) -> bool:
    """Returns whether `name` is neither hidden nor a system directory."""
    return not name.startswith(".") and name not in _SYSTEM_DIRECTORIES


def has_image_suffix(name: str) -> bool:
    """Returns whether the file name `name` has the extension of an image."""
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def is_image(path: Path) -> bool:
    """Returns whether `path` is an image, by its suffix or else by its header."""
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        return not path.is_dir()
    if not path.is_file():
        return False
    try:
        with open_image(path):  # reads only the header, so that a damaged image is reported and not skipped
            return True
    except Exception as error:  # Pillow raises many exception types
        return isinstance(error, Image.DecompressionBombError)


def _raise_error(error: OSError) -> None:
    raise error
