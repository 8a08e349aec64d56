"""A command prints only its own messages, without library logs or tracebacks."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from gcsfs.retry import HttpError

from jaxls.cli.command import run_command
from jaxls.errors import InputError
from jaxls.runtime.distributed import ClusterConfig
from jaxls.runtime.process import initialize_runtime
from jaxls.storage.checkpoint_files import get_error_type

UNRAISABLE_ERRORS_SCRIPT = """
import asyncio
import os

from jaxls.cli.command import run_command
from jaxls.runtime.console import log_info

class FailingFinalizer:
    def __init__(self, message):
        self.message = message

    def __del__(self):
        raise RuntimeError(self.message)

def command(arguments):
    FailingFinalizer("Event loop is closed")
    FailingFinalizer("unrelated error")
    asyncio.new_event_loop().create_future().set_exception(ValueError("damaged"))
    log_info("step 1")
    os._exit(1)

run_command(command, [])
"""


def test_run_command_with_pending_reads_and_an_abrupt_exit_prints_no_library_errors():
    process = subprocess.run(
        [sys.executable, "-c", UNRAISABLE_ERRORS_SCRIPT], capture_output=True, text=True, check=False
    )
    assert process.stdout == "step 1\n"
    assert "RuntimeError: unrelated error" in process.stderr
    assert "RuntimeError: Event loop is closed" not in process.stderr
    assert "never retrieved" not in process.stderr
    assert "leaked" not in process.stderr


def test_run_command_with_a_long_error_truncates_it_and_writes_a_file(capsys):
    def raise_long_error(arguments):
        raise InputError("first " + "word\n" * 100_000 + "last")

    assert run_command(raise_long_error, []) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 20 * 80
    assert Path(line.split()[-1].rstrip(")")).read_text().count("word") == 100_000


def make_http_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(f"status {status}", response=response)


def run_failing_command(error, cause=None):
    def raise_error(arguments):
        raise error from cause

    return run_command(raise_error, [])


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (FileNotFoundError(errno.ENOENT, "No such file"), 2),
        (OSError(errno.ENOSPC, "No space left on device"), 2),
        (OSError("Forbidden: b/bucket/o"), 2),
        (make_http_error(404), 2),
        (OSError(errno.EIO, "Input/output error"), 75),
        (ConnectionResetError(), 75),
        (TimeoutError(), 75),
        (requests.ReadTimeout("timed out"), 75),
        (make_http_error(503), 75),
        (HttpError({"code": 429, "message": "rate limit"}), 75),
    ],
    ids=repr,
)
def test_run_command_exits_75_only_for_a_transient_error_or_cause(error, expected_status, capsys):
    assert run_failing_command(error) == run_failing_command(InputError("cannot download"), error) == expected_status
    assert capsys.readouterr().err.count("\n") == 2


@pytest.mark.parametrize(
    ("message", "expected_status"),
    [("UNAVAILABLE: try again", 75), ("PERMISSION_DENIED: no access", 2), ("RESOURCE_EXHAUSTED: No space left", 2)],
)
def test_run_command_with_a_tensorstore_error_exits_by_its_status(message, expected_status):
    assert run_failing_command(get_error_type(ValueError(message))("cannot save")) == expected_status


def test_run_command_with_an_unexpected_error_raises_it():
    with pytest.raises(KeyError):
        run_failing_command(KeyError("bug"))


INTERRUPT_IMPORT_SCRIPT = """
import os, runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores the signal
_, interrupted_module, *sys.argv = sys.argv

class Finder:
    def find_spec(name, *_):
        if name == interrupted_module:
            os.kill(os.getpid(), signal.SIGINT)

sys.meta_path.insert(0, Finder)
runpy.run_module(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("command", "module"), [("main", "numpy"), ("compare", "jax"), ("predict", "flax"), ("main", "matplotlib")]
)
@pytest.mark.slow
def test_command_on_sigint_during_an_import_exits_130_without_a_traceback(command, module, flags, reference_run):
    arguments = [module, f"jaxls.{command}", *flags, f"--workdir={reference_run}"]
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPT_IMPORT_SCRIPT, *arguments], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (130, "Interrupted. The same command resumes.\n")


@pytest.mark.parametrize(
    ("message", "is_lost_host"), [("UNKNOWN: Gloo all-reduce failed", True), ("bad connection count", False)]
)
def test_initialize_runtime_on_a_multi_host_value_error_exits_only_for_a_lost_host(message, is_lost_host, monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr("os._exit", sys.exit)
    with pytest.raises(SystemExit if is_lost_host else ValueError), initialize_runtime(None, ClusterConfig()):
        raise ValueError(message)
