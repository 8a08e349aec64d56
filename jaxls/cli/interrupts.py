"""Handles Ctrl-C outside the training loop. It has no slow imports, so that a command can load it first."""

import os
import signal
from typing import Any

INTERRUPTED_MESSAGE = "Interrupted. The same command resumes."
INTERRUPTED_STATUS = 128 + signal.SIGINT


def exit_on_interrupt() -> None:
    """Makes Ctrl-C exit the process immediately, which is safe because every file is written atomically.

    `KeyboardInterrupt` is unreliable here: an import can convert it to another exception, and a finalizer ignores it.
    """

    def exit_process(*_: Any) -> None:
        os.write(2, f"{INTERRUPTED_MESSAGE}\n".encode())
        os._exit(INTERRUPTED_STATUS)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores the signal
        signal.signal(signal.SIGINT, exit_process)
