"""Ranks the logits of each row, with a search that is faster than `searchsorted` on a CPU."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxls.smoothing.rows import to_ordered_integers

# Comparisons with the boundaries of blocks vectorize, and replace the first gathers of the binary search.
_MAX_BLOCK_COUNT, _MIN_BLOCK_SIZE = 64, 128


@jax.jit
def compute_ranks(logits: Array) -> Array:
    """Returns 1 + the number of larger logits in the row, for each of the (B, K) `logits` and in their dtype."""
    keys = ~to_ordered_integers(jnp.where(logits == 0, 0, logits))  # descending, with -0 equal to 0
    return (1 + _count_smaller_keys(lax.sort(keys, is_stable=False), keys)).astype(logits.dtype)


def _count_smaller_keys(sorted_keys: Array, keys: Array) -> Array:
    size = keys.shape[-1]
    block_size = max(math.ceil(size / _MAX_BLOCK_COUNT), min(size, _MIN_BLOCK_SIZE))
    counts = jnp.zeros_like(keys, jnp.int32)
    for start in range(block_size, size, block_size):
        # The last block overlaps the previous one, so that it ends at the end of the row.
        counts = jnp.where(sorted_keys[:, start - 1, None] < keys, min(start, size - block_size), counts)

    def advance_counts(counts: Array, stride: Array) -> tuple[Array, None]:
        probes = jnp.take_along_axis(
            sorted_keys, counts + (stride - 1), -1, mode="promise_in_bounds", wrap_negative_indices=False
        )
        return jnp.where(probes < keys, counts + stride, counts), None

    # Each stride is half of the remaining range. They sum to the largest offset in a block.
    max_offset = block_size - 1
    strides = [((max_offset >> shift) + 1) // 2 for shift in range(max_offset.bit_length())]
    return lax.scan(advance_counts, counts, jnp.array(strides, jnp.int32))[0]
