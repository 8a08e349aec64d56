"""File I/O on local and gs:// paths, with atomic writes."""

import contextlib
import csv
import hashlib
import io
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from etils import epath

from jaxls.errors import DamagedFileError

# Matches a cell that a spreadsheet would evaluate as a formula, but not a plain negative number.
_FORMULA_PATTERN = re.compile(r"\s*[=+@]|\s*-(?![\d.]+$)|[\t\r]")
_MIN_OBJECT_WRITE_INTERVAL_SECONDS = 1  # Cloud Storage's limit for one object name

_object_write_times: dict[str, float] = {}


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is in a Cloud Storage bucket."""
    return os.fspath(path).startswith("gs://")


def resolve_path(name: str | os.PathLike[str]) -> epath.Path:
    """Returns `name` as a path, with `~` expanded if it is local."""
    return epath.Path(name if is_remote(name) else os.path.expanduser(name))


def write_bytes(path: epath.Path, content: bytes | memoryview) -> None:
    """Writes `content` to `path` atomically. In a bucket, it waits for a second after the last write to `path`."""
    if is_remote(path):
        if (write_time := _object_write_times.get(os.fspath(path))) is not None:
            time.sleep(max(0, write_time + _MIN_OBJECT_WRITE_INTERVAL_SECONDS - time.monotonic()))
        path.write_bytes(bytes(content))
        _object_write_times[os.fspath(path)] = time.monotonic()
        return
    temporary_path = path.with_name(f".{path.name}.partial")
    with open(temporary_path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary_path, path)


def write_json(path: epath.Path, value: Any) -> None:
    """Writes `value` to `path` as indented JSON, atomically."""
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: epath.Path) -> Any:
    """Returns the value in a JSON file, or raises `DamagedFileError`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from error


def write_arrays(path: epath.Path, arrays: np.ndarray | dict[str, Any]) -> None:
    """Writes one array in .npy format, or a dictionary of arrays in .npz format, atomically."""
    buffer = io.BytesIO()
    if isinstance(arrays, dict):
        np.savez(buffer, **arrays)
    else:
        np.save(buffer, arrays)
    write_bytes(path, buffer.getbuffer())


def read_arrays(path: epath.Path) -> Any:
    """Returns the array in a .npy file, or a dictionary of the arrays in an .npz file."""
    with _wrap_decode_errors(path), path.open("rb") as file:
        arrays = np.load(file)
        return arrays if isinstance(arrays, np.ndarray) else dict(arrays)


def map_array(path: epath.Path) -> np.ndarray:
    """Returns the array in a .npy file, memory-mapped if the file is local."""
    with _wrap_decode_errors(path):
        return read_arrays(path) if is_remote(path) else np.load(os.fspath(path), mmap_mode="r")


def compute_checksum(path: epath.Path) -> str:
    """Returns the XXH3 hash of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


@contextlib.contextmanager
def _wrap_decode_errors(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError, MemoryError:
        raise
    except Exception as error:  # NumPy and zipfile raise many exception types
        raise DamagedFileError(f"{path} is damaged") from error


def format_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Returns `rows` as CSV. A cell that a spreadsheet would evaluate as a formula is escaped with an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def write_csv(path: epath.Path, rows: Iterable[Sequence[Any]]) -> None:
    """Writes `rows` as UTF-8 CSV with a byte-order mark, without which Excel misreads non-ASCII text."""
    write_bytes(path, format_csv(rows).encode("utf-8-sig", "replace"))
