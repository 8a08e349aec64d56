"""Methods that penalize overconfident predictions. For a soft label, each loss is the expectation over that label."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import entr

from jaxls.smoothing.batch import Batch
from jaxls.smoothing.label_terms import (
    average_over_labels,
    compute_label_cross_entropy,
    compute_label_log_complements,
    compute_label_log_probs,
)
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.methods.fixed import get_labels
from jaxls.smoothing.options import ScalarOrSchedule, make_option_fn
from jaxls.smoothing.rows import blend


def maxsup(weight: ScalarOrSchedule = 0.1) -> Method:
    """Returns MaxSup, whose loss is CE + weight·(max logit - mean logit).

    Unlike uniform smoothing, it also lowers the maximum logit of a misclassified example.

    Zhou 2025, MaxSup: Overcoming Representation Collapse in Label Smoothing.

    Args:
        weight: The non-negative coefficient of the penalty.
    """
    weight_fn = make_option_fn("weight", weight)
    return method(lambda learned, batch: batch.labels + weight_fn(batch) * (batch.uniform - batch.predictions))


def confidence_penalty(weight: ScalarOrSchedule = 0.1) -> Method:
    """Returns the method whose loss is CE - weight·entropy(p).

    Pereyra 2017, Regularizing Neural Networks by Penalizing Confident Output Distributions.

    Args:
        weight: The non-negative coefficient of the entropy.
    """
    weight_fn = make_option_fn("weight", weight)
    return method(lambda learned, batch: batch.labels - weight_fn(batch) * batch.probs, differentiable_targets=True)


def mbls(weight: ScalarOrSchedule = 0.1, margin: ScalarOrSchedule = 10.0) -> Method:
    """Returns margin-based label smoothing, whose loss is CE + weight·mean relu(max logit - logit - margin).

    Liu 2022, The Devil is in the Margin: Margin-based Label Smoothing for Network Calibration.

    Args:
        weight: The non-negative coefficient of the penalty.
        margin: The largest distance from the maximum logit that is not penalized.
    """
    weight_fn, margin_fn = make_option_fn("weight", weight), make_option_fn("margin", margin)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        violations = _compute_margin_violations(batch, batch.logits.max(-1), margin_fn(batch))
        return compute_label_cross_entropy(batch) + weight_fn(batch) * violations.sum(-1) / batch.num_present[:, 0]

    return method(get_labels, loss_fn=compute_losses)


def acls(
    pos_lambda: ScalarOrSchedule = 1.0,
    neg_lambda: ScalarOrSchedule = 0.1,
    alpha: ScalarOrSchedule = 0.1,
    margin: ScalarOrSchedule = 10.0,
) -> Method:
    """Returns ACLS, whose loss is CE plus two squared hinge penalties on the logits.

    Park 2023, ACLS: Adaptive and Conditional Label Smoothing for Network Calibration.

    Args:
        pos_lambda: The coefficient of relu(max logit - margin)².
        neg_lambda: The coefficient of Σ relu(max logit - logit - margin)²/(K - 1), whose maximum has no gradient.
        alpha: The coefficient of the sum of both penalties.
        margin: The threshold of both penalties.
    """
    pos_lambda_fn, neg_lambda_fn = make_option_fn("pos_lambda", pos_lambda), make_option_fn("neg_lambda", neg_lambda)
    alpha_fn, margin_fn = make_option_fn("alpha", alpha), make_option_fn("margin", margin)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        max_logit = batch.logits.max(-1)
        pos_term = jax.nn.relu(max_logit - margin_fn(batch)) ** 2
        neg_term = (_compute_margin_violations(batch, lax.stop_gradient(max_logit), margin_fn(batch)) ** 2).sum(-1)
        penalty = pos_lambda_fn(batch) * pos_term
        penalty += neg_lambda_fn(batch) * neg_term / jnp.maximum(batch.num_present[:, 0] - 1, 1)
        return compute_label_cross_entropy(batch) + alpha_fn(batch) * penalty

    return method(get_labels, loss_fn=compute_losses)


def focal(gamma: ScalarOrSchedule = 2.0) -> Method:
    """Returns the focal loss, (1 - p_label)^γ·CE.

    Lin 2017, Focal Loss for Dense Object Detection; Mukhoti 2020, Calibrating Deep Neural Networks using Focal Loss.

    Args:
        gamma: γ, the non-negative exponent that down-weights confident correct predictions.
    """
    gamma_fn = make_option_fn("gamma", gamma)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        factors = jnp.exp(gamma_fn(batch) * compute_label_log_complements(batch))
        return -average_over_labels(batch, factors * compute_label_log_probs(batch))

    return method(get_labels, loss_fn=compute_losses)


def label_relaxation(alpha: ScalarOrSchedule = 0.1) -> Method:
    """Returns label relaxation: the KL divergence to the nearest distribution that gives the label at least 1 - α.

    Lienen 2021, From Label Smoothing to Label Relaxation.

    Args:
        alpha: α, in [0, 1]. The loss is zero where p_label ≥ 1 - α.
    """
    alpha_fn = make_option_fn("alpha", alpha, 0, 1)

    def is_active(batch: Batch, probs: Array) -> Array:
        return probs < 1 - alpha_fn(batch)

    def compute_targets(learned: Any, batch: Batch) -> Array:
        # An active label's target is 1 - α, and the other classes' probabilities are rescaled to sum to α.
        active = jnp.where(is_active(batch, batch.probs), batch.labels, 0)
        scales = batch.labels - active + alpha_fn(batch) * active / jnp.where(active == 0, 1, 1 - batch.probs)
        other_scales = scales.sum(-1, keepdims=True) - scales
        return (1 - alpha_fn(batch)) * active + batch.probs * (batch.labels - active + other_scales)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        alpha, log_probs = alpha_fn(batch), compute_label_log_probs(batch)
        entropy = entr(1.0 * alpha) + entr(1.0 - alpha)
        divergences = -blend(log_probs, compute_label_log_complements(batch), alpha) - entropy
        return average_over_labels(batch, jnp.where(is_active(batch, jnp.exp(log_probs)), divergences, 0))

    return method(compute_targets, loss_fn=compute_losses)


def _compute_margin_violations(batch: Batch, max_logit: Array, margin: Any) -> Array:
    return jax.nn.relu(jnp.where(batch.present, max_logit[:, None] - batch.logits, 0) - margin)
