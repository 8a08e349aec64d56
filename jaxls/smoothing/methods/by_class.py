"""Methods that smooth each class toward a class-specific soft label."""

import os
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxls.errors import InputError
from jaxls.smoothing.batch import Batch, Task
from jaxls.smoothing.examples import get_array_namespace
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.methods.prior_files import read_prior
from jaxls.smoothing.options import ScalarOrSchedule, check_boolean, check_range, make_option_fn
from jaxls.smoothing.rows import blend, find_argmax, has_finite_probs, restrict_rows


class OnlineState(NamedTuple):
    """The learned state of `ols`."""

    matrix: Array  # (K, K): this epoch's soft labels, one row per true class
    sums: Array  # (K, K): the weighted sums of this epoch's correct predictions, per class
    counts: Array  # (K,): the total weight of each sum


def ols(
    alpha: ScalarOrSchedule = 0.5,
    max_confidence: ArrayLike | None = None,
    scale: ScalarOrSchedule = 1.0,
    zero_init: bool = False,
) -> Method:
    """Returns Online Label Smoothing, whose loss is the cross-entropy to α·label + (1 - α)·S[label].

    Row k of S is the mean of the previous epoch's correct predictions for class k, or uniform if there were none.
    A soft or mixed label counts as its most probable class, weighted by that probability.

    Zhang 2021, Delving Deep into Label Smoothing.

    Args:
        alpha: α, the weight of the hard label, in [0, 1].
        max_confidence: A threshold in (0, 1]. A row of S whose maximum has reached it is no longer updated, though an
            epoch with no correct prediction still resets it. The authors use 0.88 on fine-grained datasets.
        scale: A positive factor on the loss. With α = 0.5, a scale of 2 gives the sum of the hard and soft losses.
        zero_init: Whether S starts at zero, as in the authors' CIFAR script. The first epoch's loss is then α·CE.

    >>> smoothing = ols(alpha=0.5)
    >>> state = smoothing.init(num_classes=2)
    >>> loss, state = smoothing.loss(state, jnp.log(jnp.array([[0.75, 0.25]])), jnp.array([0]))
    >>> print(smoothing.soft_labels(smoothing.end_epoch(state)).round(2))
    [[0.75 0.25]
     [0.5  0.5 ]]
    """
    alpha_fn, scale_fn = make_option_fn("alpha", alpha, 0, 1), make_option_fn("scale", scale, exclude_low=True)
    check_boolean("zero_init", zero_init)
    if max_confidence is not None:
        check_range("max_confidence", max_confidence, 0, 1, exclude_low=True)

    def init(task: Task) -> OnlineState:
        num_classes = task.num_classes
        return OnlineState(
            jnp.full((num_classes, num_classes), 0 if zero_init else 1 / num_classes, jnp.float32),
            jnp.zeros((num_classes, num_classes), jnp.float32),
            jnp.zeros(num_classes, jnp.float32),
        )

    def compute_targets(state: OnlineState, batch: Batch) -> Array:
        rows = _lookup_soft_labels(state.matrix, batch)
        soft_labels = restrict_rows(rows, batch.examples.logits, default=0 if zero_init else batch.uniform)
        return blend(soft_labels, batch.labels, alpha_fn(batch))

    def update(state: OnlineState, batch: Batch, targets: Array) -> OnlineState:
        if batch.indices is None:
            classes, weights = batch.labels.argmax(-1), batch.weights * batch.labels.max(-1)
        else:
            classes, weights = batch.indices, batch.weights
        is_correct = find_argmax(batch.logits).astype(classes.dtype) == classes
        # A step that overflowed is skipped under loss scaling, and must not add NaN to `sums`.
        mask = is_correct & has_finite_probs(batch.logits)
        weighted_probs = jnp.where(mask[:, None], weights[:, None] * batch.probs, 0)
        return state._replace(
            sums=state.sums.at[classes].add(weighted_probs.astype(jnp.float32)),
            counts=state.counts.at[classes].add(jnp.where(mask, weights, 0).astype(jnp.float32)),
        )

    def end_epoch(state: OnlineState) -> OnlineState:
        counts = state.counts[..., None]
        means = state.sums / jnp.where(counts > 0, counts, 1)
        if max_confidence is not None:
            means = jnp.where(state.matrix.max(-1, keepdims=True) >= max_confidence, state.matrix, means)
        matrix = jnp.where(counts > 0, means, 1 / counts.shape[-2])
        return OnlineState(matrix, jnp.zeros_like(state.sums), jnp.zeros_like(state.counts))

    return method(
        compute_targets,
        init_fn=init,
        update_fn=update,
        end_epoch_fn=end_epoch,
        loss_fn=lambda state, batch, targets: scale_fn(batch) * batch.cross_entropy(targets),
        soft_labels_fn=lambda state: state.matrix,
    )


def prior(distribution: ArrayLike | str | os.PathLike[str] | None = None, epsilon: ScalarOrSchedule = 0.1) -> Method:
    """Returns the method whose loss is the cross-entropy to (1 - ε)·label + ε·prior.

    Args:
        distribution: (K,) frequencies, a (K, K) matrix with one row per true class, or the path of a `.npy` or `.csv`
            file of either. Rows are normalized to sum to 1. The default is the `class_counts` passed to `init`.
        epsilon: ε, the weight of the prior, in [0, 1].
    """
    epsilon_fn = make_option_fn("epsilon", epsilon, 0, 1)
    if isinstance(distribution, str | os.PathLike):
        distribution = read_prior(distribution)
    normalized = None if distribution is None else _normalize_rows(distribution)

    def init(task: Task) -> np.ndarray:
        rows = _normalize_rows(task.class_counts) if normalized is None else normalized
        size = task.num_classes
        if rows.shape not in ((size,), (size, size)):
            raise InputError(f"a prior for {size} classes needs shape ({size},) or ({size}, {size}), not {rows.shape}")
        return rows

    def compute_targets(rows: Array, batch: Batch) -> Array:
        labels, priors = batch.labels, rows[None] if rows.ndim == 1 else _lookup_soft_labels(rows, batch)
        return blend(labels, batch.restrict(priors), epsilon_fn(batch))

    return method(
        compute_targets, init_fn=init, soft_labels_fn=lambda rows: jnp.broadcast_to(rows, (len(rows), len(rows)))
    )


def _lookup_soft_labels(matrix: Array, batch: Batch) -> Array:
    """Returns `labels @ matrix`, in O(B·K) time unless a label has more than two nonzero entries."""
    matrix = jnp.asarray(matrix)
    if batch.indices is not None:
        return matrix[batch.indices]
    labels = batch.labels.astype(matrix.dtype)
    weights, classes = lax.top_k(labels, min(2, batch.num_classes))
    return lax.cond(
        (jnp.count_nonzero(labels, -1) == jnp.count_nonzero(weights, -1)).all(),
        lambda: (weights[..., None] * matrix[classes]).sum(1),
        lambda: jnp.matmul(labels, matrix, precision="highest"),
    )


def _normalize_rows(frequencies: ArrayLike) -> np.ndarray:
    xp = get_array_namespace(frequencies)
    rows = xp.asarray(frequencies, np.float32)
    if rows.ndim not in (1, 2):
        raise InputError(f"distribution must be a vector, a matrix or a file of one, not of shape {rows.shape}")
    if xp is np and not (np.isfinite(rows).all() and (rows >= 0).all() and (rows.sum(-1) > 0).all()):
        raise InputError("a prior must be finite and non-negative, with a positive sum in each row")
    return rows / rows.sum(-1, keepdims=True)
