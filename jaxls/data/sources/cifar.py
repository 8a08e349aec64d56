"""Reads CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton) from a local copy, or else downloads them."""

import hashlib
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, NamedTuple

import numpy as np
from etils import epath

from jaxls.data.dataset import Dataset, Split
from jaxls.data.sources import cifar_pickle
from jaxls.data.sources.source import DataSource
from jaxls.errors import InputError

BASE_URL = "https://www.cs.toronto.edu/~kriz"


class Release(NamedTuple):
    """Describes the files, checksums and classes of one CIFAR dataset."""

    name: str
    archive_sha256: str
    # By batch name, the test batch last. A pickled batch is converted to the binary format before it is hashed.
    batch_sha1: dict[str, str]
    directories: tuple[str, str]  # the root directories of the binary and the Python archive
    label_fields: tuple[str, ...]  # the bytes before each image, of which the last is its class
    class_names: str


RELEASES = {
    "cifar10": Release(
        "cifar-10",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        {
            "data_batch_1": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
            "data_batch_2": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
            "data_batch_3": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
            "data_batch_4": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
            "data_batch_5": "26e2849e66a845b7f1e4614ae70f4889ae604628",
            "test_batch": "67eb016db431130d61cd03c7ad570b013799c88c",
        },
        ("cifar-10-batches-bin", "cifar-10-batches-py"),
        ("labels",),
        "airplane automobile bird cat deer dog frog horse ship truck",
    ),
    "cifar100": Release(
        "cifar-100",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        {"train": "e207cd2e05b73b1393c74c7f5e7bea451d63e08e", "test": "8fb6623e830365ff53cf14adec797474f5478006"},
        ("cifar-100-binary", "cifar-100-python"),
        ("coarse_labels", "fine_labels"),
        """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can
        castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin
        elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster
        man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck
        pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
        skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger
        tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm""",
    ),
}

_IMAGE_BYTES = 3 * 32 * 32
# The largest batch has 154 MB, or up to twice that when pickled again. Reads stop at this limit.
_MAX_BATCH_BYTES = 320_000_000


def load_cifar(release: Release, data_dir: epath.Path) -> Dataset:
    """Returns the dataset of `release` from `data_dir`, and downloads it there if there is no copy."""
    source = _find_local_copy(release, data_dir)
    if source is None:
        from jaxls.data.sources.download import download_file  # a lazy import: most runs need no HTTP client

        source = download_file(f"{BASE_URL}/{release.name}-binary.tar.gz", release.archive_sha256, data_dir)
    batches = dict(_read_directory(release, source) if source.is_dir() else _read_archive(release, source))
    if missing := [name for name in release.batch_sha1 if name not in batches]:
        raise InputError(f"{source} is missing {', '.join(missing)}; restore it, or remove it to download again")
    *train, test = (batches[name] for name in release.batch_sha1)
    return Dataset(_make_split(train), _make_split([test]), tuple(release.class_names.split()), flip_by_default=True)


def _find_local_copy(release: Release, data_dir: epath.Path) -> epath.Path | None:
    """Returns the first complete directory, else an archive, else a partial directory, which the caller reports."""
    binary_name, python_name = release.directories
    candidates = [
        *(data_dir / name for name in (binary_name, python_name, f"{python_name}-target/{python_name}")),
        data_dir,
    ]
    batch_counts = {path: len(_find_batch_files(release, path)) for path in candidates}
    complete_directories = [directory for directory, count in batch_counts.items() if count == len(release.batch_sha1)]
    archives = [*(data_dir / f"{release.name}-{kind}.tar.gz" for kind in ("binary", "python")), data_dir]
    partial_directories = [directory for directory, count in batch_counts.items() if count]
    return next(iter(complete_directories + list(filter(_is_file, archives)) + partial_directories), None)


def _is_file(path: epath.Path) -> bool:
    return path.exists() and not path.is_dir()


def _find_batch_files(release: Release, directory: epath.Path) -> dict[str, epath.Path]:
    paths = (directory / f"{name}{suffix}" for name in release.batch_sha1 for suffix in ("", ".bin"))
    return {path.stem: path for path in paths if _is_file(path)}


def _read_directory(release: Release, directory: epath.Path) -> Iterator[tuple[str, np.ndarray]]:
    for name, path in _find_batch_files(release, directory).items():
        with path.open("rb") as file:
            yield name, _read_batch(release, file, path.name, str(path))


def _read_archive(release: Release, path: epath.Path) -> Iterator[tuple[str, np.ndarray]]:
    """Reads the batches in memory, so that an interruption leaves no partially extracted files."""
    try:
        with path.open("rb") as archive_file, tarfile.open(fileobj=archive_file) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                batch_name = name.removesuffix(".bin")
                if batch_name in release.batch_sha1 and member.isfile() and (file := archive.extractfile(member)):
                    yield batch_name, _read_batch(release, file, name, f"{name} in {path}")
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise _make_corruption_error(str(path), "it is not a valid archive") from error


def _read_batch(release: Release, file: IO[bytes], name: str, location: str) -> np.ndarray:
    content = file.read(_MAX_BATCH_BYTES)
    try:
        is_binary = name.endswith(".bin")
        records = (
            np.frombuffer(content, np.uint8) if is_binary else cifar_pickle.read_records(content, release.label_fields)
        )
    except Exception as error:  # a damaged pickle can raise any exception type
        raise _make_corruption_error(location, str(error)) from error
    checksum = hashlib.sha1(np.ascontiguousarray(records).data, usedforsecurity=False).hexdigest()
    if checksum != release.batch_sha1[name.removesuffix(".bin")]:
        raise _make_corruption_error(location, f"its checksum does not match {release.name.upper()}")
    return records.reshape(-1, len(release.label_fields) + _IMAGE_BYTES)


def _make_corruption_error(location: str, reason: str) -> InputError:
    return InputError(f"{location} is truncated or corrupt ({reason}); replace it, or remove it to download again")


def _make_split(batches: list[np.ndarray]) -> Split:
    labels = np.concatenate([records[:, -_IMAGE_BYTES - 1] for records in batches])
    images = np.empty((len(labels), 32, 32, 3), np.uint8)
    for channel in range(3):
        planes = [records[:, -_IMAGE_BYTES:].reshape(-1, 3, 32, 32)[:, channel] for records in batches]
        np.concatenate(planes, out=images[..., channel])
    return Split.from_arrays(images, labels)


SOURCE = DataSource(
    lambda name: name in RELEASES,
    lambda name, options: load_cifar(RELEASES[name], options.data_dir),
    names=tuple(RELEASES),
)
