"""Subprocess execution, logging and the error type of the TPU launcher."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

type Command = list[str]

STDOUT_FD, STDERR_FD = 1, 2

_NOT_FOUND_PATTERN = re.compile("was not found|NOT_FOUND|matched no objects")


class LaunchError(Exception):
    """A fatal error. The launcher prints its message and exits with `exit_status`."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class CommandResult(NamedTuple):
    """The result of `run_command`."""

    succeeded: bool
    stdout: bytes
    error_message: str  # stderr on one line, or the exception if the command timed out or did not start

    @property
    def is_not_found(self) -> bool:
        """Whether gcloud failed because the resource or object does not exist."""
        return not self.succeeded and bool(_NOT_FOUND_PATTERN.search(self.error_message))


def run_command(command: Command, timeout_seconds: float = 1800, directory: Path | None = None) -> CommandResult:
    """Runs `command` in a new process session, which Ctrl-C does not signal, and returns its result."""
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_seconds,
            cwd=directory,
            start_new_session=True,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        return CommandResult(False, b"", str(error))
    error_message = " ".join(process.stderr.decode(errors="replace").split())
    return CommandResult(process.returncode == 0, process.stdout, error_message)


def run_required_command(command: Command, description: str, directory: Path | None = None) -> str:
    """Returns the output of a preflight `command`. If it fails, raises `LaunchError` with `description`."""
    result = run_command(command, directory=directory)
    if not result.succeeded:
        raise LaunchError(f"{description}: {result.error_message}", exit_status=2)
    return os.fsdecode(result.stdout)


def write_line(file_descriptor: int, line: str) -> None:
    """Writes `line` unbuffered and ignores `OSError`: a closed terminal or pipe must not abort the TPU's deletion."""
    with contextlib.suppress(OSError):
        os.write(file_descriptor, f"{line}\n".encode(errors="replace"))


def log_info(message: str) -> None:
    """Writes `message` to stderr."""
    write_line(STDERR_FD, f"launch_tpu: {message}")
