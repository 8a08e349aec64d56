"""Softmax and cross-entropy for validated (..., K) logits, in which a masked class has a logit of -inf.

These functions are memory-bound. Under `jit`, repeated calls share their reductions. On a CPU, XLA materializes the
operand of a single reduction but not those of a variadic `lax.reduce`, which it vectorizes only for integers.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxls.smoothing.examples import is_integer_array


def blend(labels: Array, other: ArrayLike, weight: Any) -> Array:
    """Returns the linear interpolation (1 - weight)·labels + weight·other."""
    return (1 - weight) * labels + weight * other


def to_distributions(labels: Array, logits: Array) -> Array:
    """Returns (..., K) distributions: float `labels` unchanged, or (...) indices one-hot in the dtype of `logits`."""
    return jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype) if is_integer_array(labels) else labels


def count_unmasked_classes(logits: Array) -> Array:
    """Returns the (..., 1) numbers of unmasked classes, as floats."""
    return _reduce_max_and_count(logits)[1]


def make_uniform_targets(logits: Array) -> Array:
    """Returns (..., K) uniform distributions over the unmasked classes."""
    return jnp.where(logits == -jnp.inf, 0, 1 / count_unmasked_classes(logits))


@jax.jit
def restrict_rows(rows: Array, logits: Array, default: ArrayLike) -> Array:
    """Returns (..., K) `rows` renormalized over the unmasked classes, or `default` where those have no mass."""
    masked_rows = jnp.where(logits == -jnp.inf, 0, rows.astype(logits.dtype))
    mass = masked_rows.sum(-1, keepdims=True)
    return jnp.where(mass == 0, default, masked_rows * (1 / jnp.where(mass == 0, 1, mass)))


@jax.jit
def find_argmax(logits: Array) -> Array:
    """Returns the (...) int32 index of each row's first maximum, in a third of the time of `argmax` on a CPU."""
    indices = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    is_max = logits == _reduce_max_and_count(logits)[0]
    return -_reduce_integers(jnp.where(is_max, -indices, 1 - logits.shape[-1]), is_max)[0]


@jax.custom_jvp
def select_classes(rows: Array, indices: Array) -> Array:
    """Returns the (..., 1) entries of (..., K) `rows` at (...) `indices`. Its gradient fuses, unlike a scatter."""
    return jnp.take_along_axis(rows, indices[..., None], -1, mode="promise_in_bounds", wrap_negative_indices=False)


@select_classes.defjvp
def _select_classes_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    rows, indices = primals
    is_selected = jax.nn.one_hot(indices, rows.shape[-1], dtype=bool)
    return select_classes(rows, indices), jnp.where(is_selected, tangents[0], 0).sum(-1, keepdims=True)


@jax.jit
def compute_probs(logits: Array) -> Array:
    """Returns the (..., K) softmax."""
    return normalize_rows(jnp.exp(logits - _reduce_max_and_count(logits)[0]))


def normalize_rows(rows: Array) -> Array:
    """Returns (..., K) `rows` divided by their sums, with one division per row."""
    return rows * (1 / rows.sum(-1))[..., None]


@jax.jit
def compute_log_normalizer(logits: Array) -> tuple[Array, Array]:
    """Returns the (..., 1) maximum, which has no gradient, and log Σ exp(logits - maximum).

    Their sum is the log-sum-exp. Subtracting one after the other keeps the precision of large logits.
    """
    max_logit = _reduce_max_and_count(logits)[0]
    return max_logit, jnp.log(jnp.exp(logits - max_logit).sum(-1, keepdims=True))


def has_finite_probs(logits: Array) -> Array:
    """Returns the (...) mask of the rows that have no NaN or +inf logit, and at least one unmasked class."""
    return jnp.isfinite(compute_log_normalizer(logits)[1][..., 0])


def compute_log_probs(logits: Array) -> Array:
    """Returns the (..., K) log-softmax."""
    max_logit, log_sum = compute_log_normalizer(logits)
    return logits - max_logit - log_sum


@jax.jit
def compute_cross_entropy(logits: Array, targets: Array) -> Array:
    """Returns the (...) losses -Σ targets·log p for (..., K) `targets`. A masked class with a target of 0 adds 0."""
    max_logit, log_sum = compute_log_normalizer(logits)
    shifted = jnp.where((logits == -jnp.inf) & (targets == 0), 0, logits - max_logit)
    return targets.sum(-1) * log_sum[..., 0] - (targets * shifted).sum(-1)


def compute_smoothed_cross_entropy(logits: Array, labels: Array, epsilon: Any) -> Array:
    """Returns the (...) losses for (...) or (..., K) `labels`, smoothed uniformly by the scalar `epsilon`."""
    if is_integer_array(labels):
        return compute_sparse_cross_entropy(logits, labels, jnp.asarray(epsilon, logits.dtype))[0]
    return compute_cross_entropy(logits, blend(labels, make_uniform_targets(logits), epsilon))


@jax.custom_jvp
def compute_sparse_cross_entropy(logits: Array, labels: Array, epsilon: Array) -> tuple[Array, Array]:
    """Returns the (...) smoothed losses for integer `labels`, and the (...) log-sum-exp of `logits`.

    It materializes no targets, and reuses one (..., K) buffer for the logit differences, exponentials and gradient.
    """
    return _compute_sparse_terms(logits, labels, epsilon)[0]


@compute_sparse_cross_entropy.defjvp
def _compute_sparse_cross_entropy_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    logits, labels, epsilon = primals
    results, probs, epsilon_grad = _compute_sparse_terms(logits, labels, epsilon)
    logits_grad = probs - blend(to_distributions(labels, logits), make_uniform_targets(logits), epsilon)
    return results, ((logits_grad * tangents[0]).sum(-1) + epsilon_grad * tangents[2], (probs * tangents[0]).sum(-1))


@jax.jit
def _compute_sparse_terms(logits: Array, labels: Array, epsilon: Array) -> tuple[tuple[Array, Array], Array, Array]:
    """Returns the losses and the log-sum-exp, the softmax, and the derivative of the losses by `epsilon`."""
    label_logit = select_classes(logits, labels)
    # Summing differences from the label's logit avoids cancellation when the logits are large.
    differences = jnp.where(logits == -jnp.inf, 0, jnp.where(label_logit == -jnp.inf, 0, label_logit) - logits)
    max_logit, count = _reduce_max_and_count(logits)
    mean_difference = differences.sum(-1, keepdims=True) / count
    # This data dependency changes no result. It orders the exponentials after the differences, to reuse their buffer.
    max_logit = jnp.where(jnp.isnan(mean_difference), jnp.nan, max_logit)
    exponentials = jnp.exp(logits - max_logit)
    normalizer = exponentials.sum(-1, keepdims=True)
    log_sum = jnp.log(normalizer)
    losses = log_sum + (max_logit - label_logit) + epsilon * mean_difference
    return (losses[..., 0], (max_logit + log_sum)[..., 0]), exponentials * (1 / normalizer), mean_difference[..., 0]


def to_ordered_integers(values: Array) -> Array:
    """Returns integers that have the order of the floats `values`, on which XLA reduces and sorts faster on a CPU."""
    return _flip_negative_bits(lax.stop_gradient(values).view(f"int{8 * values.dtype.itemsize}"))


def _flip_negative_bits(bits: Array) -> Array:
    """Maps the bits of floats to integers with the same ordering. It is its own inverse."""
    int_info = np.iinfo(bits.dtype)
    return bits ^ ((bits >> (int_info.bits - 1)) & int_info.max)


@jax.jit
def _reduce_max_and_count(logits: Array) -> tuple[Array, Array]:
    """Returns the (..., 1) maxima and numbers of unmasked classes, without gradients."""
    max_keys, count = _reduce_integers(to_ordered_integers(logits), logits != -jnp.inf)
    return _flip_negative_bits(max_keys).view(logits.dtype)[..., None], count.astype(logits.dtype)[..., None]


def _reduce_integers(values: Array, mask: Array) -> tuple[Array, Array]:
    """Returns the (...) maxima of the integer `values` and the (...) sums of the boolean `mask`, in one pass."""
    lowest = np.array(np.iinfo(values.dtype).min, values.dtype)
    maxima, counts = lax.reduce(
        (values, mask.astype(values.dtype)),
        (lowest, np.zeros_like(lowest)),
        lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1]),
        (values.ndim - 1,),
    )
    # These data dependencies change no result. They keep the reduction variadic if a caller uses only one output.
    return jnp.where(counts < 0, lowest, maxima), jnp.where((counts < 0) & (maxima < 0), 0, counts)
