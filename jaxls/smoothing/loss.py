"""Label smoothing and cross-entropy as plain functions."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxls.errors import InputError, make_unknown_name_error
from jaxls.smoothing.examples import (
    check_distributions,
    convert_labels,
    get_accumulation_dtype,
    is_integer_array,
    sanitize_indices,
    validate_examples,
)
from jaxls.smoothing.options import check_range
from jaxls.smoothing.rows import blend, compute_smoothed_cross_entropy
from jaxls.smoothing.sharding import call_with_auto_axes, get_example_spec

type Reduction = Literal["mean", "sum", "none"]


def smooth_labels(labels: ArrayLike, epsilon: ArrayLike = 0.1, num_classes: int | None = None) -> Array:
    """Applies uniform label smoothing.

    Args:
        labels: Integer class indices of shape (...), or float distributions of shape (..., K).
        epsilon: ε, the fraction of the probability mass that is distributed over all K classes.
        num_classes: K, which is required for integer labels.

    Returns:
        The (..., K) distributions (1 - ε)·labels + ε/K, in float32 or wider.

    >>> smooth_labels(2, epsilon=0.2, num_classes=4)
    Array([0.05, 0.05, 0.85, 0.05], dtype=float32)
    """
    check_range("epsilon", epsilon, -math.inf, 1)
    values = convert_labels(labels)
    if is_integer_array(values):
        if num_classes is None:
            raise InputError("integer labels need num_classes")
        indices, valid = sanitize_indices("label", values, num_classes)
        values = jnp.where(valid[..., None], jax.nn.one_hot(indices, num_classes), jnp.nan)
    elif values.ndim == 0 or num_classes not in (None, values.shape[-1]):
        raise InputError(f"float labels are distributions and need a last axis of classes, not shape {values.shape}")
    else:
        check_distributions(values, weights=None)
    return blend(jnp.asarray(values, get_accumulation_dtype(values)), 1 / values.shape[-1], epsilon)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    label_smoothing: ArrayLike = 0.0,
    *,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    axis: int = -1,
    reduction: Reduction = "mean",
    axis_name: Any = None,
) -> Array:
    """Computes the cross-entropy between softmax(logits) and uniformly smoothed labels.

    Args:
        logits: (..., K) logits, with the classes along `axis`. A class at -inf is masked and gets no smoothing mass.
        labels: Integer class indices of shape (...), or float distributions with the shape of `logits`.
        label_smoothing: ε, as in `smooth_labels`.
        weights: Non-negative example weights of shape (...). The mean divides by their sum, and is 0 if that is 0.
        ignore_index: Examples with this label get a weight of zero.
        axis: The class axis.
        reduction: "mean", "sum", or "none" for each example's weighted loss.
        axis_name: A mapped axis. The loss is then that of the global batch; take `pmean` of the gradients.

    Returns:
        The loss in float32 or wider: a scalar, or an array of shape (...) if `reduction` is "none".

    >>> print(f"{cross_entropy([2.0, 1.0, 0.0], 0, label_smoothing=0.1):.4f}")
    0.5076
    """
    check_range("label_smoothing", label_smoothing, -math.inf, 1)

    def compute_loss(logits: ArrayLike, labels: ArrayLike, epsilon: ArrayLike, weights: ArrayLike | None) -> Array:
        examples = validate_examples(logits, labels, weights, ignore_index, axis)
        losses = compute_smoothed_cross_entropy(examples.logits, examples.labels, epsilon)
        return reduce_losses(losses, examples.weights, reduction, axis_name)

    out_spec = get_example_spec(logits, labels, axis) if reduction == "none" else PartitionSpec()
    return call_with_auto_axes(compute_loss, out_spec, logits, labels, label_smoothing, weights)


def reduce_losses(losses: Array, weights: Array, reduction: Reduction, axis_name: Any) -> Array:
    """Applies `reduction` to `losses` and `weights` of equal shape, across `axis_name` unless that is `None`."""
    if reduction == "none":
        return losses * weights
    if reduction == "sum":
        return sum_globally(losses * weights, axis_name)
    if reduction == "mean":
        return divide_or_zero(sum_globally(losses * weights, axis_name), sum_globally(weights, axis_name))
    raise make_unknown_name_error("reduction", str(reduction), ("mean", "sum", "none"))


def sum_globally(values: Array, axis_name: Any) -> Array:
    """Returns the scalar sum of `values`, across `axis_name` unless that is `None`."""
    return values.sum() if axis_name is None else lax.psum(values.sum(), axis_name)


def divide_or_zero(weighted_sum: Array, weight_sum: Array) -> Array:
    """Returns `weighted_sum / weight_sum`. If all weights are zero, so are `weighted_sum` and the result."""
    return weighted_sum / jnp.where(weight_sum == 0, 1, weight_sum)
