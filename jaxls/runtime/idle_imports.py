"""Imports that a command needs late, done early while it waits for the compiler."""

import collections
import importlib
from collections.abc import Callable

_PENDING_NAMES: collections.deque[str] = collections.deque()


def schedule_imports(*module_names: str) -> None:
    """Queues modules for `import_until`. Their users still import them, since there may be no wait."""
    _PENDING_NAMES.extend(module_names)


def import_until(is_done: Callable[[], bool]) -> None:
    """Imports the queued modules in order, until `is_done` returns true."""
    while _PENDING_NAMES and not is_done():
        importlib.import_module(_PENDING_NAMES.popleft())
