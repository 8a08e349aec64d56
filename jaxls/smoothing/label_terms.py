"""Evaluates a per-class formula only at the classes that the labels can take.

The arrays here have L columns: one for integer labels, at the label, and K for float labels. A loss that is written
on them and passed to `average_over_labels` serves both, and needs no (B, K) temporaries for integer labels.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxls.smoothing.batch import Batch
from jaxls.smoothing.rows import compute_log_normalizer, select_classes


def select_labels(batch: Batch, rows: Array) -> Array:
    """Returns the (B, L) entries of the (B, K) `rows`."""
    return rows if batch.indices is None else select_classes(rows, batch.indices)


def sum_other_classes(batch: Batch, rows: Array) -> Array:
    """Returns the (B, L) sums of the (B, K) `rows` over all classes but one."""
    return rows.sum(-1, keepdims=True) - select_labels(batch, rows)


def average_over_labels(batch: Batch, values: Array) -> Array:
    """Returns the (B,) expectations of (B, L) `values` under the labels."""
    return (lax.stop_gradient(batch.labels) * values).sum(-1) if batch.indices is None else values[:, 0]


def compute_label_cross_entropy(batch: Batch) -> Array:
    """Returns the (B,) cross-entropy to the unsmoothed labels."""
    return -average_over_labels(batch, compute_label_log_probs(batch))


def compute_label_log_probs(batch: Batch) -> Array:
    """Returns the (B, L) values log p, with 0 for a masked class that the label does not take."""
    max_logit, log_sum = compute_log_normalizer(batch.logits)
    log_probs = select_labels(batch, batch.logits) - max_logit - log_sum
    return jnp.where(batch.present | (batch.labels != 0), log_probs, 0) if batch.indices is None else log_probs


def compute_label_log_complements(batch: Batch) -> Array:
    """Returns the (B, L) values log(1 - p), accurate even where p rounds to 1, and 0 for a sole unmasked class."""
    # Only the argmax can have p near 1. Its complement, or an integer label's, is the sum over the other classes.
    is_excluded = (batch.predictions if batch.indices is None else batch.labels) == 1
    has_one_class = batch.num_present == 1
    other_max, other_log_sum = compute_log_normalizer(jnp.where(is_excluded & ~has_one_class, -jnp.inf, batch.logits))
    max_logit, log_sum = compute_log_normalizer(batch.logits)
    log_complements = (other_max - max_logit) + (other_log_sum - log_sum)
    if batch.indices is not None:
        return log_complements
    return jnp.where(is_excluded, log_complements, jnp.log1p(-jnp.where(is_excluded, 0, batch.probs)))
