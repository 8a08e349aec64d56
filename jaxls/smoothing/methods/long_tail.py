"""Methods for imbalanced classes, which require `class_counts` in `init`."""

import jax.numpy as jnp
from jax import Array

from jaxls.errors import InputError
from jaxls.smoothing.batch import Batch, Task
from jaxls.smoothing.examples import get_array_namespace
from jaxls.smoothing.label_terms import average_over_labels, select_labels
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.methods.fixed import get_labels
from jaxls.smoothing.options import ScalarOrSchedule, make_option_fn
from jaxls.smoothing.rows import blend, compute_cross_entropy

# The lower bound of a class frequency, which keeps the logit offset of an empty class finite.
_MIN_FREQUENCY = 1e-12


def label_aware(epsilon_head: ScalarOrSchedule = 0.4, epsilon_tail: ScalarOrSchedule = 0.1) -> Method:
    """Returns label-aware smoothing, which is uniform smoothing with a larger ε for a more frequent class.

    ε = ε_tail + (ε_head - ε_tail)·sin(π·r/2), where r is the label's class count, rescaled linearly to [0, 1].

    Zhong 2021, Improving Calibration for Long-Tailed Recognition.

    Args:
        epsilon_head: The ε of the most frequent class, in [0, 1].
        epsilon_tail: The ε of the least frequent class, in [0, 1], and of all classes if their counts are equal.
    """
    head_fn = make_option_fn("epsilon_head", epsilon_head, 0, 1)
    tail_fn = make_option_fn("epsilon_tail", epsilon_tail, 0, 1)

    def init(task: Task) -> Array:
        counts = _get_class_counts(task)
        excess = counts - counts.min()
        return jnp.sin(jnp.pi / 2 * excess / jnp.where(excess.max() == 0, 1, excess.max()))

    def compute_targets(head_weights: Array, batch: Batch) -> Array:
        epsilons = blend(tail_fn(batch), head_fn(batch), head_weights.astype(batch.labels.dtype))
        epsilons = jnp.broadcast_to(epsilons, batch.labels.shape)
        mean_epsilons = average_over_labels(batch, select_labels(batch, epsilons))
        return (1 - epsilons) * batch.labels + mean_epsilons[:, None] * batch.uniform

    return method(compute_targets, init_fn=init)


def logit_adjustment(tau: ScalarOrSchedule = 1.0) -> Method:
    """Returns the logit-adjusted loss: the cross-entropy of logits + τ·log(class frequencies).

    Predictions use the unadjusted logits, which then minimize the class-balanced error.

    Menon 2021, Long-Tail Learning via Logit Adjustment.

    Args:
        tau: τ, the non-negative scale of the adjustment.
    """
    tau_fn = make_option_fn("tau", tau)

    def init(task: Task) -> Array:
        counts = _get_class_counts(task)
        return jnp.log(jnp.maximum(counts / counts.sum(), _MIN_FREQUENCY))

    def compute_losses(log_frequencies: Array, batch: Batch, targets: Array) -> Array:
        offsets = tau_fn(batch) * log_frequencies[None].astype(batch.logits.dtype)
        return compute_cross_entropy(batch.logits + offsets, targets)

    return method(get_labels, init_fn=init, loss_fn=compute_losses)


def _get_class_counts(task: Task) -> Array:
    """Returns the (K,) float32 `class_counts`. Their values are validated unless they are traced."""
    xp = get_array_namespace(task.class_counts)
    counts = xp.asarray(task.class_counts, xp.float32)
    if counts.shape != (task.num_classes,):
        raise InputError(f"class_counts must have shape ({task.num_classes},), not {counts.shape}")
    if xp is not jnp and not (xp.isfinite(counts).all() and counts.min() >= 0 and counts.sum() > 0):
        raise InputError("class_counts must be finite and non-negative, with a positive sum")
    return jnp.asarray(counts)
