"""Tie-breaking for the gradient of max pooling."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

# Values within this tolerance of the maximum are tied, and the first is selected. Identity-initialized kernels copy
# equal values (a saturated GELU, a flat background); otherwise rounding, which varies with the device count, decides.
TIE_TOLERANCE = 1e-3


def find_first_tie(candidates: list[Array], dtype: Any) -> Array:
    """Returns, elementwise, the index of the first candidate within `TIE_TOLERANCE` of the maximum."""
    threshold = functools.reduce(jnp.maximum, candidates) - TIE_TOLERANCE
    first_index = jnp.full(threshold.shape, len(candidates) - 1, dtype)
    for index in reversed(range(len(candidates) - 1)):
        first_index = jnp.where(candidates[index] >= threshold, dtype(index), first_index)
    return first_index
