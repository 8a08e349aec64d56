"""Runs a command so that invalid input and transient failures give a one-line error and their own exit statuses."""

import logging
import sys
import threading
from collections.abc import Callable, Sequence

from tqdm import tqdm

from jaxls.cli.exit_status import INPUT_ERROR_STATUS, TRANSIENT_ERROR_STATUS, is_transient
from jaxls.cli.interrupts import INTERRUPTED_MESSAGE, INTERRUPTED_STATUS
from jaxls.errors import InputError, TrainingInterrupted, write_error_details

_MAX_MESSAGE_CHARACTERS = 1200


def run_command(command: Callable[[Sequence[str]], None], arguments: Sequence[str]) -> int:
    """Calls `command` with `arguments`, prints any expected error, and returns the exit status."""
    _suppress_library_logs()
    try:
        command(arguments)
    except TrainingInterrupted as interruption:
        print(f"Stopped and saved at step {interruption.step:,}. The same command resumes.", file=sys.stderr)
        return 128 + interruption.signal
    except KeyboardInterrupt:
        print(INTERRUPTED_MESSAGE, file=sys.stderr)
        return INTERRUPTED_STATUS
    except Exception as error:
        if not (isinstance(error, InputError | OSError) or is_transient(error)):
            raise
        print("error:", _truncate_message(str(error) or type(error).__name__), file=sys.stderr)
        return TRANSIENT_ERROR_STATUS if is_transient(error) else INPUT_ERROR_STATUS
    return 0


def _truncate_message(message: str) -> str:
    line = " ".join(message.splitlines())
    if len(line) <= _MAX_MESSAGE_CHARACTERS:
        return line
    half_length = _MAX_MESSAGE_CHARACTERS // 2
    return f"{line[:half_length]} ... {line[-half_length:]} (the full message is in {write_error_details([message])})"


def _suppress_library_logs() -> None:
    """Suppresses library messages that duplicate this package's errors, or that users cannot act on."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs there
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which Python reports as leaked after a kill

    # Orbax aborts a restore at the first damaged array, and its pending asynchronous reads then fail too.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
