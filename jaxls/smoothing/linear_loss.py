"""The smoothed cross-entropy of a linear output layer, which never holds all the logits."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxls.errors import InputError
from jaxls.smoothing.chunks import Head, Rows, compute_row_losses, compute_weighted_sum
from jaxls.smoothing.examples import (
    convert_labels,
    get_accumulation_dtype,
    is_integer_array,
    make_one_class_error,
    upcast_logits,
    validate_indices,
)
from jaxls.smoothing.loss import Reduction, divide_or_zero, reduce_losses, sum_globally
from jaxls.smoothing.options import check_range
from jaxls.smoothing.sharding import call_with_auto_axes, get_example_spec

# The default chunk is a fixed fraction of the rows, within these bounds. Every chunk reads and writes the kernel's
# gradient once, so smaller chunks are slower.
_DEFAULT_CHUNK_COUNT = 16
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 256, 4096


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    label_smoothing: ArrayLike = 0.0,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    z_loss: ArrayLike = 0.0,
    logit_soft_cap: ArrayLike | None = None,
    chunk_size: int | None = None,
    reduction: Reduction = "mean",
    axis_name: Any = None,
) -> Array:
    """Computes `cross_entropy(hidden @ kernel + bias, labels, ...)` from the logits of one chunk of rows at a time.

    Under `grad`, the forward pass also computes the gradients, for a total of three matmuls. With a `reduction` of
    "none", the backward pass recomputes the logits in a fourth. `jax.jvp` is not supported.

    Args:
        hidden: (..., D) hidden states. Their dtype is that of the matmuls' operands, which accumulate in float32.
        kernel: The (D, K) kernel of the output layer.
        labels: Integer class indices of shape (...).
        label_smoothing: ε, as in `smooth_labels`.
        bias: The (K,) bias of the output layer. A class at -inf is masked, which suits a padded vocabulary.
        weights: As in `cross_entropy`. A row of weight zero may hold any values.
        ignore_index: Rows with this label get a weight of zero.
        z_loss: The non-negative coefficient of log(Σ exp(logits))², which is added to each row's loss.
        logit_soft_cap: A positive c, which replaces the logits with c·tanh(logits/c).
        chunk_size: The maximum number of rows whose logits a device holds at once. The default is a sixteenth of its
            rows, and from 256 to 4,096.
        reduction: "mean", "sum", or "none" for each row's weighted loss.
        axis_name: A mapped axis, as in `cross_entropy`.

    Returns:
        The loss in float32 or wider: a scalar, or an array of shape (...) if `reduction` is "none".

    >>> print(f"{linear_cross_entropy([[1.0]], [[2.0, 1.0, 0.0]], [0], label_smoothing=0.1):.4f}")
    0.5076
    """
    check_range("label_smoothing", label_smoothing, -math.inf, 1)
    check_range("z_loss", z_loss)
    if logit_soft_cap is not None:
        check_range("logit_soft_cap", logit_soft_cap, exclude_low=True)
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise InputError(f"chunk_size must be a positive integer, not {chunk_size!r}")
    row_spec = get_example_spec(hidden, labels)

    def compute_loss(hidden: Any, labels: Any, weights: Any, head: Head) -> Array:
        rows, head = _validate_arguments(hidden, labels, weights, ignore_index, head)
        if reduction not in ("mean", "sum"):
            losses = _map_over_shards(compute_row_losses, rows, head, row_spec, chunk_size)
            return reduce_losses(losses, rows.weights, reduction, axis_name)
        total = sum_globally(_map_over_shards(compute_weighted_sum, rows, head, row_spec, chunk_size), axis_name)
        return total if reduction == "sum" else divide_or_zero(total, sum_globally(rows.weights, axis_name))

    head = Head(kernel, bias, label_smoothing, z_loss, logit_soft_cap)
    out_spec = row_spec if reduction == "none" else PartitionSpec()
    return call_with_auto_axes(compute_loss, out_spec, hidden, labels, weights, head)


def _validate_arguments(
    hidden: Any, labels: Any, weights: Any, ignore_index: int | None, head: Head
) -> tuple[Rows, Head]:
    hidden, kernel, labels = jnp.asarray(hidden), jnp.asarray(head.kernel), convert_labels(labels)
    if kernel.ndim != 2 or hidden.shape[-1:] != kernel.shape[:1]:
        raise InputError(
            f"hidden and kernel must have shapes (..., D) and (D, K), not {hidden.shape} and {kernel.shape}"
        )
    if kernel.shape[1] == 1:
        raise make_one_class_error("logits", (*hidden.shape[:-1], 1))
    if not is_integer_array(labels) or labels.shape != hidden.shape[:-1]:
        raise InputError(
            f"hidden of shape {hidden.shape} needs integer labels of shape {hidden.shape[:-1]}, "
            f"not {labels.dtype} labels of shape {labels.shape}"
        )
    dtype = get_accumulation_dtype(hidden)
    hidden, kernel = (x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(dtype) for x in (hidden, kernel))
    bias = None if head.bias is None else upcast_logits(jnp.asarray(head.bias)).astype(dtype)
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise InputError(f"bias must have shape {kernel.shape[1:]}, not {bias.shape}")
    labels, weights = validate_indices(labels, kernel.shape[1], weights, ignore_index, dtype)
    scalars = (None if scalar is None else jnp.asarray(scalar, dtype) for scalar in head[2:])
    return Rows(jnp.where(weights[..., None] == 0, 0, hidden), labels, weights), Head(kernel, bias, *scalars)


def _map_over_shards(
    function: Callable[..., Array], rows: Rows, head: Head, row_spec: PartitionSpec, chunk_size: int | None
) -> Array:
    """Applies `function` to each shard of `rows`, so that devices sum the head's gradient once and not per chunk.

    The result has the dimensions of the labels: one value per row, or a sum per shard.
    """

    def compute_shard(rows: Rows, head: Head) -> Array:
        shape, row_count = rows.labels.shape, rows.labels.size
        flat_rows = jax.tree.map(lambda leaf: leaf.reshape(row_count, *leaf.shape[len(shape) :]), rows)
        default_size = min(max(math.ceil(row_count / _DEFAULT_CHUNK_COUNT), _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
        result = function(*_unify_varying_axes((flat_rows, head)), chunk_size or default_size)
        return result.reshape(shape if result.ndim else (1,) * len(shape))

    if not (axes := set(jax.tree.leaves(tuple(row_spec)))):
        return compute_shard(rows, head)
    mapped = jax.shard_map(compute_shard, in_specs=(row_spec, PartitionSpec()), out_specs=row_spec, axis_names=axes)
    return jax.jit(mapped)(rows, head)  # `shard_map` over only some axes of a mesh requires `jit`


def _unify_varying_axes[T](tree: T) -> T:
    """Casts all leaves to vary over the same `shard_map` axes, as `custom_vjp` and the carry of `scan` require."""
    axes = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: lax.pcast(leaf, tuple(axes - jax.typeof(leaf).mat.varying), to="varying"), tree)
