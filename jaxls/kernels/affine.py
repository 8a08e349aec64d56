"""The elementwise part of batch norm, which every backend fuses with the activation."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

type Activation = Callable[[Array], Array]


def apply_affine(values: Array, scale: Array, shift: Array, shortcut: Array | None) -> Array:
    """Returns `values * scale + shift + shortcut` in float32. `scale` and `shift` broadcast to `values`."""
    result = values.astype(jnp.float32) * scale + shift
    return result if shortcut is None else result + shortcut.astype(jnp.float32)
