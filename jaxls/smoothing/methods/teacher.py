"""Knowledge distillation, whose targets come from another model."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxls.errors import InputError
from jaxls.smoothing.batch import Batch
from jaxls.smoothing.examples import upcast_logits
from jaxls.smoothing.label_terms import compute_label_cross_entropy
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.options import ScalarOrSchedule, check_boolean, make_option_fn
from jaxls.smoothing.rows import blend, compute_log_normalizer, count_unmasked_classes, normalize_rows

_STANDARDIZATION_EPSILON = 1e-7


def distillation(
    alpha: ScalarOrSchedule = 0.9, temperature: ScalarOrSchedule = 2.0, standardize: bool = False
) -> Method:
    """Returns knowledge distillation, whose loss is (1 - α)·CE + α·temperature²·KL(t, s).

    t and s are the teacher's and the student's softmax at that temperature, and `targets` returns t.
    It requires `teacher_logits`, with the shape of the logits, in `loss`.

    Hinton 2015, Distilling the Knowledge in a Neural Network; Sun 2024, Logit Standardization in Knowledge
    Distillation.

    Args:
        alpha: α, the weight of the distillation term, in [0, 1].
        temperature: The positive softmax temperature of both models.
        standardize: Whether to give each row of both models' logits zero mean and unit variance in the KL term.
    """
    alpha_fn = make_option_fn("alpha", alpha, 0, 1)
    temperature_fn = make_option_fn("temperature", temperature, exclude_low=True)
    check_boolean("standardize", standardize)

    def scale_logits(logits: Array, batch: Batch) -> Array:
        """Returns the (B, K) logits at the temperature, shifted to a maximum of 0."""
        logits = _standardize_rows(logits) if standardize else logits
        return (logits - compute_log_normalizer(logits)[0]) / temperature_fn(batch)

    def compute_targets(learned: Any, batch: Batch) -> Array:
        return normalize_rows(jnp.exp(scale_logits(_get_teacher_logits(batch), batch)))

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        divergences = _compute_divergences(
            scale_logits(_get_teacher_logits(batch), batch), scale_logits(batch.logits, batch)
        )
        return blend(compute_label_cross_entropy(batch), temperature_fn(batch) ** 2 * divergences, alpha_fn(batch))

    return method(compute_targets, loss_fn=compute_losses)


def _get_teacher_logits(batch: Batch) -> Array:
    """Returns the (B, K) teacher's logits, in which the student's masked classes are masked too."""
    logits, teacher_logits = batch.examples.logits, batch.extras.get("teacher_logits")
    if teacher_logits is None:
        raise InputError("this method requires the argument teacher_logits=")
    if getattr(teacher_logits, "shape", None) != logits.shape:
        raise InputError(f"teacher_logits must be an array of shape {(*batch.examples.shape, batch.num_classes)}")
    return jnp.where(batch.present, upcast_logits(lax.stop_gradient(teacher_logits)).astype(logits.dtype), -jnp.inf)


def _compute_divergences(teacher_logits: Array, logits: Array) -> Array:
    """Returns the (B,) values KL(softmax(teacher_logits), softmax(logits)), for rows whose maximum is 0."""
    exponentials = jnp.exp(teacher_logits)
    teacher_sum = exponentials.sum(-1)
    differences = jnp.where(teacher_logits == -jnp.inf, 0, teacher_logits - logits)
    return (exponentials * differences).sum(-1) / teacher_sum + jnp.log(jnp.exp(logits).sum(-1) / teacher_sum)


def _standardize_rows(logits: Array) -> Array:
    """Returns the z-scores of each row's unmasked logits, with the sample standard deviation."""
    is_masked, count = logits == -jnp.inf, count_unmasked_classes(logits)
    mean = jnp.where(is_masked, 0, logits).sum(-1, keepdims=True) / count
    deviations = jnp.where(is_masked, 0, logits - mean)
    variance = (deviations**2).sum(-1, keepdims=True) / jnp.maximum(count - 1, 1)
    # A constant row, as from a zero-initialized head, would otherwise have a gradient of the order of 1e7.
    scale = jnp.sqrt(jnp.where(variance == 0, 1, variance)) + _STANDARDIZATION_EPSILON
    return jnp.where(is_masked, -jnp.inf, deviations / scale)
