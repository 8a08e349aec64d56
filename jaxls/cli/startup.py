"""Prepares a command's process. It has no slow imports, so that a command can load it first."""

import atexit
import gc

from jaxls.cli.interrupts import exit_on_interrupt


def prepare_process() -> None:
    """Handles Ctrl-C, and keeps the garbage collector from scanning the long-lived objects of imports and tracing."""
    exit_on_interrupt()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # the collections at exit would take half a second
