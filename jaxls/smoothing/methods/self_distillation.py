"""Self-distillation methods, whose targets come from the model's own predictions for each example."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxls.errors import InputError
from jaxls.smoothing.batch import Batch, Task
from jaxls.smoothing.examples import sanitize_indices
from jaxls.smoothing.label_terms import (
    average_over_labels,
    compute_label_cross_entropy,
    compute_label_log_complements,
    sum_other_classes,
)
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.methods.fixed import get_labels
from jaxls.smoothing.options import ScalarOrSchedule, check_range, make_option_fn
from jaxls.smoothing.ranks import compute_ranks
from jaxls.smoothing.rows import blend, has_finite_probs, normalize_rows, restrict_rows

# The paper starts after 60 of its 200 epochs.
_DEFAULT_START_FRACTION = 0.3
# `elr` clips probabilities to this distance from 0 and 1, which keeps its logarithm finite.
_ELR_MIN_PROB = 1e-4


class ExampleState(NamedTuple):
    """The learned state of `ps_kd` and `self_adaptive`."""

    table: Array  # (num_examples, K) stored targets; an all-zero row defaults to the example's label
    epoch: Array  # the number of completed epochs
    milestone: Array  # `num_epochs` for `ps_kd`, and `start_epoch` for `self_adaptive`


def ps_kd(alpha: ScalarOrSchedule = 0.8) -> Method:
    """Returns progressive self-distillation: the cross-entropy to (1 - a)·label + a·the example's last prediction.

    It requires `num_examples` and `num_epochs` in `init`, and `ids` in `loss`.

    Kim 2021, Self-Knowledge Distillation with Progressive Refinement of Targets.

    Args:
        alpha: α, in [0, 1]. The weight a = α·(epoch + 1)/num_epochs reaches it in the last epoch.
    """
    alpha_fn = make_option_fn("alpha", alpha, 0, 1)

    def compute_targets(state: ExampleState, batch: Batch) -> Array:
        progress = jnp.minimum((state.epoch + 1) / state.milestone, 1).astype(batch.labels.dtype)
        return blend(batch.labels, _lookup_targets(state, batch), alpha_fn(batch) * progress)

    return method(
        compute_targets,
        init_fn=lambda task: _create_state(task, task.num_epochs),
        update_fn=lambda state, batch, targets: _update_targets(state, batch, batch.probs, batch.weights > 0),
        end_epoch_fn=_increment_epoch,
        remembers_examples=True,
    )


def self_adaptive(momentum: ScalarOrSchedule = 0.9, start_epoch: int | None = None) -> Method:
    """Returns self-adaptive training: the cross-entropy to a moving average of each example's predictions.

    Each example is weighted by the maximum of its average. It requires `num_examples` in `init`, and `ids` in `loss`.

    Huang 2020, Self-Adaptive Training: beyond Empirical Risk Minimization.

    Args:
        momentum: The decay of the exponential moving average per update, in [0, 1].
        start_epoch: Earlier epochs train on the labels. The default is 30% of the `num_epochs` passed to `init`.
    """
    momentum_fn = make_option_fn("momentum", momentum, 0, 1)
    if start_epoch is not None:
        check_range("start_epoch", start_epoch)

    def init(task: Task) -> ExampleState:
        start = round(_DEFAULT_START_FRACTION * task.num_epochs) if start_epoch is None else start_epoch
        if task.has("num_epochs") and start >= task.num_epochs:
            raise InputError(f"start_epoch={start} is never reached with num_epochs={task.num_epochs}")
        return _create_state(task, start)

    def has_started(state: ExampleState) -> Array:
        return state.epoch >= state.milestone

    def compute_targets(state: ExampleState, batch: Batch) -> Array:
        average = _lookup_targets(state, batch)
        if not batch.has("logits"):
            return average
        return blend(batch.probs, average, jnp.where(has_started(state), momentum_fn(batch), 1))

    def update(state: ExampleState, batch: Batch, targets: Array) -> ExampleState:
        return _update_targets(state, batch, targets, has_started(state) & (batch.weights > 0))

    return method(
        compute_targets,
        init_fn=init,
        update_fn=update,
        end_epoch_fn=_increment_epoch,
        weight_fn=lambda state, batch, targets: jnp.where(has_started(state), targets.max(-1), 1),
        remembers_examples=True,
    )


def elr(momentum: ScalarOrSchedule = 0.7, weight: ScalarOrSchedule = 3.0) -> Method:
    """Returns early-learning regularization, whose loss is CE + weight·log(1 - Σ T·p).

    T is a moving average of the example's predictions, which starts at zero and includes the current one.
    It requires `num_examples` in `init`, and `ids` in `loss`.

    Liu 2020, Early-Learning Regularization Prevents Memorization of Noisy Labels.

    Args:
        momentum: The decay of the exponential moving average per update, in [0, 1].
        weight: The non-negative coefficient of the regularizer.
    """
    momentum_fn, weight_fn = make_option_fn("momentum", momentum, 0, 1), make_option_fn("weight", weight)

    def clip_probs(batch: Batch) -> Array:
        return jnp.where(batch.present, jnp.clip(batch.probs, _ELR_MIN_PROB, 1 - _ELR_MIN_PROB), 0)

    def compute_averages(table: Array, batch: Batch) -> Array:
        return blend(normalize_rows(clip_probs(batch)), _lookup_rows(table, batch), momentum_fn(batch))

    def compute_losses(table: Array, batch: Batch, averages: Array) -> Array:
        agreement = (averages * clip_probs(batch)).sum(-1)
        return compute_label_cross_entropy(batch) + weight_fn(batch) * jnp.log1p(-agreement)

    return method(
        compute_averages,
        init_fn=_create_table,
        update_fn=lambda table, batch, averages: _update_rows(table, batch, averages, batch.weights > 0),
        loss_fn=compute_losses,
        remembers_examples=True,
    )


def zipf(weight: ScalarOrSchedule = 0.1) -> Method:
    """Returns Zipf's label smoothing, whose loss is CE + weight·KL(t, s) over the non-label classes.

    s is the softmax of their logits, and t is proportional to 1/rank of each logit.

    Liang 2022, Efficient One Pass Self-Distillation with Zipf's Label Smoothing.

    Args:
        weight: The non-negative coefficient of the KL term.
    """
    weight_fn = make_option_fn("weight", weight)

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        ranks = compute_ranks(batch.logits)
        inverse_ranks = jnp.where(batch.present, 1 / ranks, 0)
        terms = -inverse_ranks * (jnp.log(ranks) + jnp.where(batch.present, batch.log_probs, 0))
        normalizer = jnp.where(batch.num_present == 1, 1, sum_other_classes(batch, inverse_ranks))
        divergences = sum_other_classes(batch, terms) / normalizer - jnp.log(normalizer)
        divergences += compute_label_log_complements(batch)
        return compute_label_cross_entropy(batch) + weight_fn(batch) * average_over_labels(batch, divergences)

    return method(get_labels, loss_fn=compute_losses)


def _create_table(task: Task) -> Array:
    return jnp.zeros((task.num_examples, task.num_classes), jnp.float32)


def _create_state(task: Task, milestone: int) -> ExampleState:
    return ExampleState(_create_table(task), jnp.float32(0), jnp.float32(milestone))


def _increment_epoch(state: ExampleState) -> ExampleState:
    return state._replace(epoch=state.epoch + 1)


def _lookup_targets(state: ExampleState, batch: Batch) -> Array:
    return restrict_rows(_lookup_rows(state.table, batch), batch.examples.logits, default=batch.labels)


def _update_targets(state: ExampleState, batch: Batch, rows: Array, mask: Array) -> ExampleState:
    return state._replace(table=_update_rows(state.table, batch, rows, mask))


def _lookup_rows(table: Array, batch: Batch) -> Array:
    """Returns the (B, K) rows at `batch.ids`, with NaN for an id that is out of range."""
    ids, valid = sanitize_indices("id", batch.ids, len(table), mask=batch.weights > 0)
    return jnp.where(valid[:, None], jnp.asarray(table)[ids].astype(batch.labels.dtype), jnp.nan)


def _update_rows(table: Array, batch: Batch, rows: Array, mask: Array) -> Array:
    """Stores `rows` at `batch.ids` where `mask` is true. A duplicate id gets the mean of its rows."""
    table = jnp.asarray(table)
    ids, valid = sanitize_indices("id", batch.ids, len(table), mask)
    mask &= valid & has_finite_probs(batch.logits)
    sorted_ids = jnp.sort(jnp.where(mask, ids, -1))
    id_counts = jnp.searchsorted(sorted_ids, ids, side="right") - jnp.searchsorted(sorted_ids, ids, side="left")
    # Adding a delta updates a donated table in place; `set` after reading the row would copy it.
    delta = (rows.astype(table.dtype) - table[ids]) / jnp.maximum(id_counts, 1).astype(table.dtype)[:, None]
    return table.at[ids].add(jnp.where(mask[:, None], delta, 0))
