"""Process-wide settings, which only a command may change."""

import contextlib
import ctypes
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import platformdirs
from etils import epath

from jaxls import files
from jaxls.caches import evict_entries
from jaxls.errors import InputError
from jaxls.runtime.distributed import ClusterConfig, join_cluster
from jaxls.runtime.idle_imports import schedule_imports

# The runtime's errors begin with a status code. JAX raises some of them as ValueError.
_LOST_HOST_MESSAGE = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|"
    "[A-Z_]+: (?is:.*(gloo|nccl|heartbeat|coordinat|barrier|connection|socket|slice health))"
)
_MAX_COMPILATION_CACHE_BYTES = 2e9
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_MAX: never trim the heap, grow it by 64 MiB, and never use mmap.
_MALLOC_SETTINGS = {-1: -1, -2: 64 << 20, -4: 0}


def enable_compilation_cache(location: str | None = None) -> None:
    """`location` is a directory, a gs:// path or "none". The default is JAX's variable, or else the user's cache."""
    location = location or os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if not location:
        location = str(directory := platformdirs.user_cache_path("jaxls") / "compiled")
        evict_entries(directory, "(.+)-cache", _MAX_COMPILATION_CACHE_BYTES)
    if location.lower() == "none":
        jax.config.update("jax_enable_compilation_cache", False)
        return
    jax.config.update("jax_compilation_cache_dir", os.fspath(files.resolve_path(location)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    _delete_damaged_entries(files.resolve_path(location))


def _delete_damaged_entries(directory: epath.Path) -> None:
    """JAX only warns of an entry that a kill or a full disk has truncated, and never writes that entry again."""
    show_warning = warnings.showwarning

    def delete_or_show(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        if not (match := re.match("Error reading persistent compilation cache entry for '(.+?)'", str(message))):
            show_warning(message, *arguments, **keywords)
            return
        with contextlib.suppress(OSError):
            for path in directory.glob(f"{match[1]}-*-cache"):  # the warning names the program, not the entry
                path.unlink()

    warnings.showwarning = delete_or_show


def disable_malloc_trim() -> None:
    """XLA allocates in every call. If glibc returns that memory to the kernel, page faults can double the step time."""
    # Only the main thread's heap can hold a program's whole working memory, so programs must start there.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


@contextlib.contextmanager
def initialize_runtime(compilation_cache: str | None, cluster: ClusterConfig) -> Iterator[None]:
    """Sets this process up, and joins the other hosts if `cluster` asks for that."""
    enable_compilation_cache(compilation_cache)
    disable_malloc_trim()
    schedule_imports("orbax.checkpoint", "scipy.optimize", "matplotlib.figure", "matplotlib.backends.backend_agg")
    if cluster.distributed or cluster.coordinator:
        join_cluster(cluster)
        if jax.default_backend() == "cpu":
            # CPU hosts deadlock when one has loaded a program that another has compiled.
            enable_compilation_cache("none")
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, InputError):
            raise
        if "RESOURCE_EXHAUSTED" in reason:
            raise InputError("the device is out of memory; raise --accumulate, or lower --image_size") from error
        if jax.process_count() == 1 or not _LOST_HOST_MESSAGE.match(str(error)):
            raise
        print(f"error: lost another host ({reason}). The same command resumes.", file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit would wait for that host
