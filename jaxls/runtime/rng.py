"""A run's random streams. Every key derives from the seed, so neither a restart nor the device count changes it."""

import enum
from typing import Any

import jax
from jax import Array


class RandomStream(enum.IntEnum):
    """The values are folded into the keys, so changing one changes every run."""

    ORDER = 0
    AUGMENTATION = 1
    MIXING = 2
    SMOOTHING = 3
    DROPOUT = 4
    PRUNING = 5


def make_stream_key(seed: Any, stream: RandomStream) -> Array:
    return jax.random.fold_in(jax.random.key(seed), int(stream))


def make_example_keys(key: Array, ids: Array) -> Array:
    """Returns (N,) keys for (N,) example ids."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, ids)
