"""Decodes labeled image files into a dataset."""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path

import numpy as np

from jaxls.data.cache import DecodeOptions, ExampleReader, decode_examples
from jaxls.data.classes import convert_to_class_indices, sort_class_names
from jaxls.data.dataset import Dataset, Split
from jaxls.data.encoded_images import FileReader
from jaxls.data.images import DecodedImage, open_image, read_image
from jaxls.data.sources.layout import Layout


def load_labeled_files(root: Path, layout: Layout, options: DecodeOptions) -> Dataset:
    """Returns the dataset of the files in `layout`, named relative to `root` and decoded according to `options`."""
    files, notes, groups = layout
    class_names = sort_class_names(file.class_name for file in files["train"])
    paths = [file.path for split_files in files.values() for file in split_files]
    labels = np.concatenate(
        [
            convert_to_class_indices(
                np.array([file.class_name for file in split_files]), class_names, f"the {split} split"
            )
            for split, split_files in files.items()
        ]
    )

    find_areas, lock = functools.cache(functools.partial(_find_lossless_areas, paths)), threading.Lock()

    def read_example(index: int, min_side: int) -> tuple[DecodedImage, int]:
        with lock:
            full_size_areas = () if options.legacy else find_areas()
        image = read_image(
            paths[index],
            min_side,
            full_size_areas=full_size_areas,
            legacy=options.legacy,
            color_space=options.rules.color_space,
        )
        return image, labels[index]

    reader = ExampleReader(
        hash_file_metadata(paths),
        len(paths),
        len(files["train"]),
        read_example,
        lambda index: str(paths[index]),
        FileReader(paths),
    )
    decoded = decode_examples(reader, options)
    prefix = os.path.join(root, "")
    file_names = [str(path).removeprefix(prefix) for path in paths]
    all_examples = Split.from_arrays(decoded.store, labels, decoded.digests, file_names, groups)
    return Dataset.from_splits(
        all_examples.partition({split: len(split_files) for split, split_files in files.items()}),
        class_names,
        file_names=file_names,
        pixel_range=decoded.pixel_range,
        notes=notes,
        legacy=options.legacy,
        rules=options.rules,
    )


def _find_lossless_areas(paths: list[Path]) -> set[int]:
    """Returns the pixel counts of non-JPEG files. A JPEG equals its lossless copy only if decoded at full size."""
    other_paths, areas = [path for path in paths if path.suffix.lower() not in (".jpg", ".jpeg")], set()
    for path in other_paths if len(other_paths) < len(paths) else ():
        with contextlib.suppress(Exception), open_image(path) as image:  # decoding reports an unreadable file
            areas.add(image.width * image.height)
    return areas


def hash_file_metadata(paths: list[Path]) -> str:
    """Returns a hash of the paths, sizes and modification times of files."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            stat_result = path.stat()
        except OSError:  # a broken link is reported with the unreadable files
            stat_result = path.lstat()
        digest.update(
            os.fsencode(
                f"{path.absolute()}\0{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}\0"
            )
        )
    return digest.hexdigest()
