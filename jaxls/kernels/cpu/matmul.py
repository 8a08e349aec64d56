"""Matmuls whose rows are split into blocks along a leading batch axis, which XLA runs fastest on a CPU.

XLA accumulates bfloat16 products in a float32 buffer that it allocates on each call. In a batched matmul, that buffer
has the size of one block, so it stays in the CPU cache.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

# Each block has its own copy of the weights, which is negligible if the block is this many times as large.
_MIN_BLOCK_TO_WEIGHTS_RATIO = 8
# With fewer rows, the overhead of starting a matmul dominates.
_MIN_BLOCK_ROWS = 256


def count_blocks(tile_count: int, rows_per_tile: int, in_channels: int, out_channels: int) -> int:
    """Returns the largest divisor of `tile_count` whose blocks satisfy both size limits, or else 1."""
    min_rows = _MIN_BLOCK_TO_WEIGHTS_RATIO * in_channels * out_channels // (in_channels + out_channels)
    max_count = tile_count * rows_per_tile // max(_MIN_BLOCK_ROWS, min_rows)
    return max(count for count in range(1, max(1, min(tile_count, max_count)) + 1) if tile_count % count == 0)


@jax.custom_vjp
def multiply_blocks(rows: Array, weights: Array) -> Array:
    """Returns the (blocks, ..., M, F) product of (blocks, ..., M, C) `rows` and (..., C, F) `weights`."""
    return _multiply_blocks_forward(rows, weights)[0]


def _multiply_blocks_forward(rows: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    block_weights = jnp.broadcast_to(weights, (len(rows), *weights.shape))
    return jnp.einsum("...mc,...cf->...mf", rows, block_weights), (rows, block_weights)


def _multiply_blocks_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    rows, block_weights = residuals
    # If it were fused with the sum over blocks, the matmul would run on one core.
    block_weights_grad = lax.optimization_barrier(jnp.einsum("...mc,...mf->...cf", rows, gradient))
    return jnp.einsum("...mf,...cf->...mc", gradient, block_weights), block_weights_grad.sum(0)


multiply_blocks.defvjp(_multiply_blocks_forward, _multiply_blocks_backward)
