"""Bounds the size of a cache directory."""

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path

from jaxls.errors import InputError

_DEFAULT_CACHE_GB = 10


def get_max_cache_bytes() -> float:
    """Returns the size limit of each cache of data, which `$JAXLS_CACHE_GB` sets."""
    text = os.environ.get("JAXLS_CACHE_GB") or _DEFAULT_CACHE_GB
    try:
        return 1e9 * float(text)
    except ValueError:
        raise InputError(f"JAXLS_CACHE_GB must be a number, not {text!r}") from None


def evict_entries(directory: Path, entry_pattern: str, max_bytes: float, keep: str | None = None) -> None:
    """Deletes the least recently used entries until the rest, not counting `keep`, fit in `max_bytes`.

    Args:
        directory: The cache. It need not exist.
        entry_pattern: Matches the names of the cache's own files; no other file is touched. Its first group is the
            name of the file's entry.
        max_bytes: The size limit.
        keep: The name of an entry that is in use.
    """
    paths: dict[str, list[Path]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    last_use_times: dict[str, float] = defaultdict(float)
    for path in directory.glob("*"):
        if (match := re.fullmatch(entry_pattern, path.name)) and (entry := match[1]) != keep:
            with contextlib.suppress(OSError):  # another process may be evicting too
                stat_result = path.stat()
                paths[entry].append(path)
                sizes[entry] += stat_result.st_size
                last_use_times[entry] = max(last_use_times[entry], stat_result.st_atime, stat_result.st_mtime)
    total_bytes = 0
    for entry in sorted(paths, key=last_use_times.__getitem__, reverse=True):
        total_bytes += sizes[entry]
        for path in paths[entry] if total_bytes > max_bytes else ():
            with contextlib.suppress(OSError):
                path.unlink()
