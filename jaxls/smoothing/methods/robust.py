"""Methods that are robust to label noise. For a soft label, each loss is the expectation over that label."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxls.smoothing.batch import Batch
from jaxls.smoothing.label_terms import average_over_labels, compute_label_log_probs
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.methods.fixed import get_labels
from jaxls.smoothing.options import ScalarOrSchedule, make_option_fn
from jaxls.smoothing.rows import blend

_MIN_TARGET = 1e-4


def bootstrap_soft(beta: ScalarOrSchedule = 0.95) -> Method:
    """Returns soft bootstrapping: the cross-entropy to β·label + (1 - β)·p, with gradients through the target.

    Reed 2015, Training Deep Neural Networks on Noisy Labels with Bootstrapping.

    Args:
        beta: β, the weight of the label, in [0, 1].
    """
    beta_fn = make_option_fn("beta", beta, 0, 1)
    return method(lambda learned, batch: blend(batch.probs, batch.labels, beta_fn(batch)), differentiable_targets=True)


def bootstrap_hard(beta: ScalarOrSchedule = 0.8) -> Method:
    """Returns hard bootstrapping: the cross-entropy to β·label + (1 - β)·one_hot(argmax p).

    Reed 2015, Training Deep Neural Networks on Noisy Labels with Bootstrapping.

    Args:
        beta: β, the weight of the label, in [0, 1].
    """
    beta_fn = make_option_fn("beta", beta, 0, 1)
    return method(lambda learned, batch: blend(batch.predictions, batch.labels, beta_fn(batch)))


def symmetric_ce(alpha: ScalarOrSchedule = 0.1, beta: ScalarOrSchedule = 1.0) -> Method:
    """Returns the symmetric cross-entropy, α·CE(t) - β·Σ p·log t, where t is the label with zeros replaced by 1e-4.

    Wang 2019, Symmetric Cross Entropy for Robust Learning with Noisy Labels.

    Args:
        alpha: α, the non-negative weight of the cross-entropy.
        beta: β, the non-negative weight of the reverse cross-entropy.
    """
    alpha_fn, beta_fn = make_option_fn("alpha", alpha), make_option_fn("beta", beta)

    def compute_targets(learned: Any, batch: Batch) -> Array:
        return batch.labels + jnp.where(batch.present, _MIN_TARGET * (1 - batch.labels), 0)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        other_mass = -average_over_labels(batch, jnp.expm1(compute_label_log_probs(batch)))
        return alpha_fn(batch) * batch.cross_entropy(targets) - beta_fn(batch) * math.log(_MIN_TARGET) * other_mass

    return method(compute_targets, loss_fn=compute_losses)


def generalized_ce(q: ScalarOrSchedule = 0.7) -> Method:
    """Returns the generalized cross-entropy, (1 - p_label^q)/q.

    Zhang 2018, Generalized Cross Entropy Loss for Training Deep Neural Networks with Noisy Labels.

    Args:
        q: The exponent, in (0, 1]. The loss tends to the cross-entropy as q → 0, and is the absolute error at q = 1.
    """
    q_fn = make_option_fn("q", q, 0, 1, exclude_low=True)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        return -average_over_labels(batch, jnp.expm1(q_fn(batch) * compute_label_log_probs(batch))) / q_fn(batch)

    return method(get_labels, loss_fn=compute_losses)
