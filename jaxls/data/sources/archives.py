"""Extracts zip and tar archives safely, into a cache from which they are read as directories."""

import contextlib
import functools
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import filelock
import psutil
from tqdm import tqdm

from jaxls.caches import get_max_cache_bytes
from jaxls.data.dataset import Dataset, InputKind
from jaxls.data.image_files import has_image_suffix, is_visible
from jaxls.data.sources.directories import MIN_IMAGE_COUNT, load_directory
from jaxls.data.sources.labeled_files import hash_file_metadata
from jaxls.data.sources.source import DataSource, LoadOptions
from jaxls.data.sources.table_files import get_table_format, is_plain_text
from jaxls.errors import InputError

_ARCHIVE_NAME_PATTERN = re.compile(r".*\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)", re.IGNORECASE)
_MAX_MEMBER_COUNT = 5_000_000
# An archive may unpack to the larger of this size and this multiple of its own size.
_ALWAYS_ALLOWED_BYTES = 10**9
_MAX_COMPRESSION_RATIO = 100
_MAX_FREE_SPACE_FRACTION = 0.9
_MAX_PADDING_BYTES = 1 << 24


def is_archive(path: Path) -> bool:
    """Returns whether `path` is a file with an archive's extension, other than a zip file of arrays."""
    if not (_ARCHIVE_NAME_PATTERN.fullmatch(path.name) and path.is_file()):
        return False
    with contextlib.suppress(zipfile.BadZipFile, OSError, ValueError, RuntimeError), zipfile.ZipFile(path) as archive:
        return not all(name.endswith(".npy") for name in archive.namelist() or [""])
    return True


def extract_archive(path: Path, destination: Path) -> int:
    """Extracts the archive at `path` into the existing directory `destination`, and returns the number of bytes."""
    max_bytes = max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    free_bytes = _MAX_FREE_SPACE_FRACTION * shutil.disk_usage(destination).free

    def check_limits(byte_count: int, member_count: int) -> None:
        if byte_count > max_bytes or member_count > _MAX_MEMBER_COUNT:
            raise InputError(
                f"{path} unpacks to over {max_bytes / 1e9:,.1f} GB or {_MAX_MEMBER_COUNT:,} files; "
                "if you trust it, extract it and set --dataset to the directory"
            )
        if byte_count > free_bytes:
            raise InputError(
                f"{path} unpacks to more than the {free_bytes / 1e9:,.1f} GB that are free in {destination.parent}"
            )

    with _open_archive(path) as archive:
        if isinstance(archive, zipfile.ZipFile):  # it reads no more than the size that a member declares
            byte_count = sum(member.file_size for member in archive.infolist())
            check_limits(byte_count, len(archive.infolist()))
            for member in tqdm(archive.infolist(), "Extracting", leave=False, disable=None, unit=" files"):
                member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
                _check_member_name(member.filename, path)
                if member.flag_bits & 1:
                    raise InputError(f"{path} is encrypted; extract it and set --dataset to the directory")
                archive.extract(member, destination)
            return byte_count
        byte_count, created_directories = 0, set()
        for count, entry in enumerate(tqdm(archive, "Extracting", leave=False, disable=None, unit=" files"), 1):
            check_limits(byte_count := byte_count + entry.size, count)
            _check_member_name(entry.name, path)
            if entry.isdir():
                continue
            # Links become copies, so that no member can redirect a later one outside `destination`.
            target = destination / entry.name
            if target.parent not in created_directories:
                target.parent.mkdir(parents=True, exist_ok=True)
                created_directories.add(target.parent)
            if entry.islnk() or entry.issym():
                source = _find_link_source(entry, destination, path)
                check_limits(byte_count := byte_count + source.stat().st_size, count)
                shutil.copyfile(source, target)
            elif entry.isfile():
                with target.open("wb") as file:
                    shutil.copyfileobj(_open_member(archive, entry), file)
        _check_end_marker(archive)
        return byte_count


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile | tarfile.TarFile]:
    try:
        is_zip = path.suffix.lower() == ".zip"
        with zipfile.ZipFile(path, metadata_encoding="utf-8") if is_zip else tarfile.open(path) as archive:
            yield archive
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} has file names that are not UTF-8; extract it and set --dataset to the directory"
        ) from error
    except InputError:
        raise
    except Exception as error:  # each decompressor has its own exception type
        reason = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"cannot extract {path}, which may be truncated or corrupt: {reason}") from error


def _open_member(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> IO[bytes]:
    file = archive.extractfile(entry)
    assert file is not None
    return file


def _check_end_marker(archive: tarfile.TarFile) -> None:
    """`tarfile` takes a missing or damaged header for the end, and stops before the compressed stream's checksum."""
    stream: Any = archive.fileobj
    if stream.tell() != archive.offset + tarfile.BLOCKSIZE or stream.read(_MAX_PADDING_BYTES).strip(b"\0"):
        raise tarfile.ReadError("it has no end marker after its last readable file")


def _check_member_name(name: str, path: Path) -> None:
    if PureWindowsPath(name).anchor or ".." in re.split(r"[/\\]", name):
        raise InputError(f"{path} has the member {name[:200]!r}, which points outside the archive")


def _find_link_source(entry: tarfile.TarInfo, destination: Path, path: Path) -> Path:
    name = os.path.normpath(os.path.join(os.path.dirname(entry.name) if entry.issym() else "", entry.linkname))
    if PureWindowsPath(name).anchor or name.startswith("..") or not (destination / name).is_file():
        raise InputError(
            f"{path} has the link {entry.name[:200]!r}, which is not to an earlier file in the archive; "
            "create it with tar --dereference"
        )
    return destination / name


def _extract_to_cache(path: Path, cache_directory: Path) -> Path:
    """Returns the directory of the archive's files. Other processes do not evict it while this one lives."""
    entry = cache_directory / hash_file_metadata([path])[:24]
    cache_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache_directory / ".lock"):
        if not (entry / "size").exists():
            _evict_entries(cache_directory)
            shutil.rmtree(entry, ignore_errors=True)
            (entry / "files").mkdir(parents=True)
            try:
                byte_count = extract_archive(path, entry / "files")
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
            (entry / "size").write_text(str(byte_count))
        with contextlib.suppress(PermissionError):
            (entry / f"{os.getpid()}.pid").touch()
    return entry / "files"


def _evict_entries(cache_directory: Path) -> None:
    """Deletes incomplete entries, and the least recently used ones that exceed the cache's size."""
    entries = [entry for entry in cache_directory.iterdir() if re.fullmatch("[0-9a-f]{24}", entry.name)]
    total_bytes = 0.0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime):
        size = (entry / "size").read_text() if (entry / "size").exists() else ""
        total_bytes += int(size or 0)
        is_in_use = any(psutil.pid_exists(int(marker.stem)) for marker in entry.glob("[0-9]*.pid"))
        if (not size or total_bytes > get_max_cache_bytes()) and not is_in_use:
            (entry / "size").unlink(missing_ok=True)
            shutil.rmtree(entry, ignore_errors=True)


def _load_archive(name: str, options: LoadOptions) -> Dataset:
    path = Path(name).expanduser()
    directory = _extract_to_cache(path, options.decoding.cache_directory / "archives")
    try:
        dataset = load_directory(directory, options)
    except InputError as error:
        raise InputError(str(error).replace(str(directory), str(path))) from error
    return dataset.replace(notes=tuple(note.replace(str(directory), str(path)) for note in dataset.notes))


def _iterate_members(archive: zipfile.ZipFile | tarfile.TarFile) -> Iterator[tuple[Path, Callable[[], IO[bytes]]]]:
    """Yields the path of each file, and a function that opens it."""
    if isinstance(archive, zipfile.ZipFile):
        names = (name for name in archive.namelist() if not name.endswith("/"))
        return ((Path(name), functools.partial(archive.open, name)) for name in names)
    return ((Path(entry.name), functools.partial(_open_member, archive, entry)) for entry in archive if entry.isfile())


def _find_input_kind(name: str, file_column: str | None) -> InputKind:
    """Reads the names of the members up to the first few images, and the schema of a Parquet file."""
    image_count, has_table = 0, False
    with _open_archive(Path(name).expanduser()) as archive:
        for path, open_member in _iterate_members(archive):
            if not all(map(is_visible, path.parts)):
                continue
            image_count += has_image_suffix(path.name)
            if file_column or image_count >= MIN_IMAGE_COUNT:
                return "image"
            if get_table_format(path) == "parquet":
                from jaxls.data.tabular.table import has_image_column  # pyarrow is slow to import

                with open_member() as file:
                    if has_image_column(file, path):
                        return "image"
            has_table = has_table or (get_table_format(path) is not None and not is_plain_text(path))
    return "vector" if has_table else "image"


SOURCE = DataSource(
    lambda name: is_archive(Path(name).expanduser()),
    _load_archive,
    is_path=True,
    find_input_kind=_find_input_kind,
    reads_tables=True,
)
