"""The smoothed sigmoid loss, for binary and multi-label heads."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxls.errors import InputError
from jaxls.smoothing.examples import (
    broadcast_weights,
    convert_to_array,
    get_accumulation_dtype,
    get_array_namespace,
    upcast_logits,
)
from jaxls.smoothing.loss import Reduction, reduce_losses
from jaxls.smoothing.options import check_range
from jaxls.smoothing.rows import blend
from jaxls.smoothing.sharding import call_with_auto_axes, get_spec


def binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    label_smoothing: ArrayLike = 0.0,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: Any = None,
) -> Array:
    """Computes the cross-entropy between sigmoid(logits) and (1 - ε)·labels + ε/2, for each element.

    Args:
        logits: Logits of any shape. An element at -inf whose label is 0 is masked: it has a weight of zero.
        labels: Integers, booleans or probabilities in [0, 1], with the shape of `logits`.
        label_smoothing: ε, at most 1.
        weights: Non-negative weights with the shape of `logits`, or without its last axis to weight whole examples.
        reduction: "mean" over all elements, "sum", or "none" for each element's weighted loss.
        axis_name: A mapped axis, as in `cross_entropy`.

    Returns:
        The loss in float32 or wider: a scalar, or an array with the shape of `logits` if `reduction` is "none".

    >>> print(f"{binary_cross_entropy([2.0, -1.0], [True, False], label_smoothing=0.1):.4f}")
    0.2951
    """
    check_range("label_smoothing", label_smoothing, -math.inf, 1)

    def compute_loss(logits: ArrayLike, labels: ArrayLike, epsilon: ArrayLike, weights: ArrayLike | None) -> Array:
        logits, labels, weights = _validate_elements(jnp.asarray(logits), convert_to_array(labels), weights)
        losses = _compute_term(logits, labels, epsilon) + _compute_term(-logits, 1 - labels, epsilon)
        return reduce_losses(losses, weights, reduction, axis_name)

    out_spec = (get_spec(logits) or get_spec(labels)) if reduction == "none" else PartitionSpec()
    return call_with_auto_axes(compute_loss, out_spec, logits, labels, label_smoothing, weights)


def _compute_term(logits: Array, labels: Array, epsilon: ArrayLike) -> Array:
    """Returns -target·log sigmoid(logits), which is 0 for a target of 0 at any logit."""
    targets = blend(labels, 0.5, jnp.asarray(epsilon, logits.dtype))
    return -targets * jax.nn.log_sigmoid(jnp.where((targets == 0) & (logits == -jnp.inf), 0, logits))


def _validate_elements(logits: Array, labels: Any, weights: Any) -> tuple[Array, Array, Array]:
    """Returns logits, labels and weights of one shape and dtype. A traced label outside [0, 1] gets a NaN weight."""
    if labels.shape != logits.shape:
        raise InputError(f"logits of shape {logits.shape} need labels of the same shape, not {labels.shape}")
    if labels.dtype.kind in "OSUc":
        raise InputError(f"labels must be integers, booleans or floats, not {labels.dtype}")
    weights = convert_to_array(1 if weights is None else weights)
    if weights.shape == logits.shape:
        weights = broadcast_weights(weights, logits.shape)
    else:
        weights = broadcast_weights(weights, logits.shape[:-1])
        weights = weights[..., None] if logits.ndim else weights
    xp, dtype = get_array_namespace(labels, weights), get_accumulation_dtype(logits)
    labels, weights = xp.asarray(labels, dtype), xp.broadcast_to(xp.asarray(weights, dtype), logits.shape)
    in_range = (labels >= 0) & (labels <= 1)
    valid = in_range | (weights == 0)
    if xp is np and not valid.all():
        raise InputError(f"binary labels must be from 0 to 1, but one is {labels[~valid].flat[0]:g}")
    logits = upcast_logits(logits)
    weights = jnp.where((logits == -jnp.inf) & (labels == 0), 0, jnp.where(valid, weights, jnp.nan))
    return jnp.where(weights == 0, 0, logits), jnp.where(in_range, labels, 0), weights
