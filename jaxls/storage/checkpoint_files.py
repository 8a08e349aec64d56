"""Finds and reads Orbax checkpoints, and tells damage from transient errors."""

import re
from typing import NamedTuple

from etils import epath

from jaxls import files
from jaxls.errors import InputError, TransientError
from jaxls.storage.schema import LoopProgress, NamedArrays, decode_record, hash_arrays

_READ_ATTEMPTS = 2
# TensorStore raises these as ValueError.
_TRANSIENT_STATUS = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED")
_ACCESS_STATUS = re.compile("PERMISSION_DENIED|UNAUTHENTICATED")
_TEMPORARY_NAME = re.compile(r"\d+\.orbax-checkpoint-tmp.*")


class CheckpointContent(NamedTuple):
    arrays: NamedArrays
    progress: LoopProgress


def list_checkpoints(directory: epath.Path) -> list[epath.Path]:
    """Returns the committed checkpoints, the newest first."""
    return sorted(filter(_is_committed, _list_orbax_directories(directory)), key=lambda path: -int(path.name))


def list_uncommitted_checkpoints(directory: epath.Path) -> list[epath.Path]:
    return [path for path in _list_orbax_directories(directory) if not _is_committed(path)]


def get_error_type(error: BaseException) -> type[InputError]:
    """Returns the type with which to report an Orbax `error`. TensorStore gives its status only in the message."""
    is_transient = _TRANSIENT_STATUS.search(str(error)) and not re.search("No space left|quota exceeded", str(error))
    return TransientError if is_transient else InputError


def read_checkpoint(path: epath.Path) -> CheckpointContent | None:
    """Returns `None` for damage: a failure that repeats although every file can be read.

    Raises:
        InputError: For any other failure, which may be transient, and for a newer format.
    """
    for _ in range(_READ_ATTEMPTS):
        try:
            return _read_content(path)
        except InputError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, for damage and for I/O errors alike
            failure = error
    try:
        if isinstance(failure, OSError | MemoryError) and not isinstance(failure, FileNotFoundError):
            raise failure
        if _TRANSIENT_STATUS.search(str(failure)) or _ACCESS_STATUS.search(str(failure)):
            raise OSError(str(failure))
        _read_all_files(path)
    except (OSError, MemoryError) as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        message = f"cannot read {path}: {cause}. Nothing was changed; run the command again"
        raise get_error_type(error)(message) from error
    return None


def _read_content(path: epath.Path) -> CheckpointContent:
    import orbax.checkpoint as ocp  # here, because the first step of a new run should not wait for it

    stored = ocp.JsonCheckpointHandler().restore(path / "progress")
    progress = decode_record(LoopProgress, stored, path)
    arrays = ocp.StandardCheckpointHandler().restore(path / "state")
    if hash_arrays(arrays) != stored["sha256"]:
        raise ValueError("wrong checksum")
    return CheckpointContent(arrays, progress)


def _list_orbax_directories(directory: epath.Path) -> list[epath.Path]:
    """Anything else in `directory` is the user's."""

    def is_checkpoint(path: epath.Path) -> bool:
        return path.name.isdecimal() and any(
            (path / name).exists() for name in ("_CHECKPOINT_METADATA", "state", "progress")
        )

    paths = directory.iterdir() if directory.exists() else []
    return [path for path in paths if path.is_dir() and (_TEMPORARY_NAME.fullmatch(path.name) or is_checkpoint(path))]


def _is_committed(path: epath.Path) -> bool:
    """Orbax renames a local directory when it is done, and in a bucket adds a file."""
    return path.name.isdecimal() and (not files.is_remote(path) or (path / "commit_success.txt").exists())


def _read_all_files(path: epath.Path) -> None:
    if path.is_dir():
        for child in path.iterdir():
            _read_all_files(child)
    else:
        path.read_bytes()
