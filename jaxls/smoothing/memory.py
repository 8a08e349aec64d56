"""Checks that a method's state fits in device memory before it is allocated."""

from typing import Any

import jax

from jaxls.errors import InputError

# A checkpoint, or an update without buffer donation, makes a second copy of the state.
_MAX_MEMORY_FRACTION = 0.5


def count_bytes(shapes: Any) -> int:
    """Returns the total size of `shapes`, a pytree from `jax.eval_shape`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def check_state_size(shapes: Any) -> None:
    """Raises `InputError` if `shapes`, a pytree from `jax.eval_shape`, would take over half of the device memory."""
    state_bytes = count_bytes(shapes)
    if state_bytes and state_bytes > _MAX_MEMORY_FRACTION * (device_bytes := _get_device_memory_bytes()):
        raise InputError(
            f"the method's state would take {state_bytes / 1e9:,.1f} GB, "
            f"over half of the device's {device_bytes / 1e9:,.1f} GB"
        )


def _get_device_memory_bytes() -> int:
    import psutil  # imported lazily, to keep `import jaxls` fast

    # A CPU device reports no memory statistics, and uses host memory.
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return int(memory_stats.get("bytes_limit", psutil.virtual_memory().total))
