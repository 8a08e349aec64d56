"""The loss and gradients of `linear_cross_entropy`, as a scan over chunks of validated rows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxls.smoothing.examples import get_accumulation_dtype
from jaxls.smoothing.rows import compute_sparse_cross_entropy


class Rows(NamedTuple):
    """The inputs that have one entry per row. In a gradient, a field is `None` if it is zero."""

    hidden: Array  # (N, D), with zeros in a row of weight zero
    labels: Any  # (N,) valid class indices
    weights: Any  # (N,) in the accumulation dtype


class Head(NamedTuple):
    """The inputs that all rows share. All but `kernel` have the accumulation dtype."""

    kernel: Any  # (D, K)
    bias: Any  # (K,) or None
    epsilon: Any
    z_loss: Any
    soft_cap: Any  # a scalar or None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def compute_weighted_sum(rows: Rows, head: Head, chunk_size: int) -> Array:
    """Returns Σ weights·losses. Its cotangent is a scalar, so the forward pass can compute the gradients."""
    return (rows.weights * compute_row_losses(rows, head, chunk_size)).sum()


def _compute_weighted_sum_fwd(rows: Rows, head: Head, chunk_size: int) -> tuple[Array, Any]:
    losses, hidden_grad, head_grad = _scan_gradients(rows, head, chunk_size)
    gradients = Rows(hidden_grad, None, losses), head_grad
    # The empty slices carry only their dtypes to the backward pass.
    return (rows.weights * losses).sum(), (gradients, rows.hidden[:0], head.kernel[:0])


def _compute_weighted_sum_bwd(chunk_size: int, residuals: Any, cotangent: Array) -> tuple[Rows, Head]:
    gradients, hidden, kernel = residuals
    rows_grad, head_grad = jax.tree.map(lambda gradient: cotangent * gradient, gradients)
    return _cast_gradients(rows_grad, head_grad, hidden, kernel)


compute_weighted_sum.defvjp(_compute_weighted_sum_fwd, _compute_weighted_sum_bwd)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
@functools.partial(jax.jit, static_argnums=2)
def compute_row_losses(rows: Rows, head: Head, chunk_size: int) -> Array:
    """Returns the (N,) unweighted losses. Each row has its own cotangent, so the backward pass repeats the scan."""
    kernel = head.kernel.astype(rows.hidden.dtype)

    def compute_chunk(chunk: Rows) -> Array:
        return _compute_losses(_multiply(chunk.hidden, kernel, (1, 0)), head, chunk)

    return _merge_chunks(lax.map(compute_chunk, _split_chunks(rows, chunk_size)), len(rows.labels))


def _compute_row_losses_fwd(rows: Rows, head: Head, chunk_size: int) -> tuple[Array, Any]:
    return compute_row_losses(rows, head, chunk_size), (rows, head)


def _compute_row_losses_bwd(chunk_size: int, residuals: Any, cotangents: Array) -> tuple[Rows, Head]:
    rows, head = residuals
    _, hidden_grad, head_grad = _scan_gradients(rows._replace(weights=cotangents), head, chunk_size)
    return _cast_gradients(Rows(hidden_grad, None, None), head_grad, rows.hidden, head.kernel)


compute_row_losses.defvjp(_compute_row_losses_fwd, _compute_row_losses_bwd)


def _compute_losses(products: Array, head: Head, chunk: Rows) -> Array:
    """Returns the (C,) losses from the (C, K) `products` of a chunk's hidden states and the kernel."""
    logits = products if head.bias is None else products + head.bias[None]
    if head.soft_cap is not None:
        is_masked = logits == -jnp.inf
        capped_logits = head.soft_cap * jnp.tanh(jnp.where(is_masked, 0, logits) / head.soft_cap)
        logits = jnp.where(is_masked, -jnp.inf, capped_logits)
    losses, log_normalizers = compute_sparse_cross_entropy(logits, chunk.labels, head.epsilon)
    # The placeholder label of a row of weight zero may be a masked class, whose loss is infinite.
    return jnp.where(chunk.weights == 0, 0, losses + head.z_loss * log_normalizers**2)


@functools.partial(jax.jit, static_argnums=2)
def _scan_gradients(rows: Rows, head: Head, chunk_size: int) -> tuple[Array, Array, Head]:
    """Returns the (N,) losses, and the gradients of Σ weights·losses by `hidden` and `head`, in float32 or wider."""
    kernel = head.kernel.astype(rows.hidden.dtype)

    def accumulate_chunk(head_grad: Head, chunk: Rows) -> tuple[Head, tuple[Array, Array]]:
        compute_losses = functools.partial(_compute_losses, chunk=chunk)
        losses, pullback = jax.vjp(compute_losses, _multiply(chunk.hidden, kernel, (1, 0)), head._replace(kernel=None))
        products_grad, chunk_grad = pullback(chunk.weights)
        products_grad = products_grad.astype(kernel.dtype)
        chunk_grad = chunk_grad._replace(kernel=_multiply(chunk.hidden, products_grad, (0, 0)))
        return jax.tree.map(jnp.add, head_grad, chunk_grad), (losses, _multiply(products_grad, kernel, (1, 1)))

    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, rows.weights.dtype), head)
    head_grad, chunk_results = lax.scan(accumulate_chunk, zeros, _split_chunks(rows, chunk_size))
    losses, hidden_grad = (_merge_chunks(result, len(rows.labels)) for result in chunk_results)
    return losses, hidden_grad, head_grad


def _cast_gradients(rows_grad: Rows, head_grad: Head, hidden: Array, kernel: Array) -> tuple[Rows, Head]:
    return (
        rows_grad._replace(hidden=rows_grad.hidden.astype(hidden.dtype)),
        head_grad._replace(kernel=head_grad.kernel.astype(kernel.dtype)),
    )


def _multiply(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    """Contracts one axis of each matrix, with accumulation and result in float32 or wider."""
    return jnp.tensordot(left, right, axes, preferred_element_type=get_accumulation_dtype(left))


def _split_chunks(rows: Rows, max_chunk_size: int) -> Rows:
    """Pads `rows` with rows of weight zero, and reshapes them to equal chunks along a new leading axis.

    The chunks are interleaved. If the compiler shards the rows, every chunk then has rows on every device.
    """
    row_count = len(rows.labels)
    chunk_count = max(math.ceil(row_count / max_chunk_size), 1)
    chunk_size = math.ceil(row_count / chunk_count)

    def split_leaf(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, chunk_count * chunk_size - row_count)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(chunk_size, chunk_count, *leaf.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(split_leaf, rows)


def _merge_chunks(chunks: Array, row_count: int) -> Array:
    return lax.collapse(chunks.swapaxes(0, 1), 0, 2)[:row_count]
