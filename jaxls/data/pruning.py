"""Dynamic data pruning: selects each epoch's examples by their margins. It runs on the host, between epochs."""

from typing import Any, NamedTuple

import numpy as np

from jaxls.data.batch_plan import BatchPlan
from jaxls.runtime.rng import RandomStream

# The width of the uniform noise that is added to each example's rank in [0, 1).
_RANK_NOISE = 0.5
# A kept example's weight is its probability of being kept, at least the first value, to the power of the second. An
# exponent of -1 would undo the selection's bias (InfoBatch, Qin 2024), but also its emphasis on hard examples.
_MIN_KEEP_PROBABILITY, _WEIGHT_EXPONENT = 0.15, -0.5
# An epoch ends with up to this many uniformly sampled batches, which then dominate batch norm's running statistics.
_MAX_UNIFORM_STEPS, _MAX_UNIFORM_FRACTION = 5, 0.25
# A mixed example whose own class has less weight than this has no usable margin.
_MIN_MARGIN_WEIGHT = 0.01


class PruningState(NamedTuple):
    """What was known of each training example when the current epoch began."""

    recent_margins: Any  # (N,) at the last visit; 0 before the first
    visit_counts: Any  # (N,)
    margin_totals: Any  # (N, 2): `TrainState.margins`, whose growth during the epoch gives the next recent margins


class EpochSelection(NamedTuple):
    """The examples of one epoch."""

    order: np.ndarray  # (N,) example ids, of which the epoch trains on as many as its steps hold
    visit_counts: np.ndarray  # (N,) by example id
    weights: np.ndarray | None = None  # (N,) by example id: the factors of the losses


def create_pruning_state(train_size: int) -> PruningState:
    """Returns the state before the first epoch."""
    return PruningState(
        np.zeros(train_size, np.float32), np.zeros(train_size, np.int32), np.zeros((train_size, 2), np.float32)
    )


def select_examples(state: PruningState, labels: np.ndarray, plan: BatchPlan, seed: int, epoch: int) -> EpochSelection:
    """Returns the examples of `epoch`: mostly those with the smallest margins in their class, and some at random.

    Ranking within each class keeps the proportions of the (N,) `labels`. Examples without a visit come first.
    """
    rng = np.random.RandomState([seed, epoch, RandomStream.PRUNING])  # whose stream is the same in every NumPy version
    step_count = plan.epoch_step_counts[epoch]
    uniform_count = min(_MAX_UNIFORM_STEPS, int(_MAX_UNIFORM_FRACTION * step_count)) * plan.batch_size
    uniform_ids, ids = np.split(rng.permutation(len(labels)).astype(np.int32), [uniform_count])
    margins = np.where(state.visit_counts > 0, state.recent_margins, -np.inf)
    ranks = _rank_within_classes(margins[ids], labels[ids])
    priorities = ranks + _RANK_NOISE * rng.random_sample(len(ids))
    kept, skipped = np.split(priorities.argsort(kind="stable"), [step_count * plan.batch_size - uniform_count])
    weights, threshold = np.ones(len(labels), np.float32), priorities[skipped].min(initial=np.inf)
    weights[ids] = np.clip((threshold - ranks) / _RANK_NOISE, _MIN_KEEP_PROBABILITY, 1) ** _WEIGHT_EXPONENT
    order = np.concatenate([rng.permutation(ids[kept]), uniform_ids, ids[skipped]])
    return EpochSelection(order, state.visit_counts, weights)


def record_epoch(state: PruningState, margin_totals: np.ndarray) -> PruningState:
    """Returns the state for the next epoch, from the (N, 2) `TrainState.margins` at the end of this one.

    The result's `margin_totals` count a skipped example's recent margin for this epoch too. Margins grow during
    training, so an easy example's mean would otherwise cover only its early, small ones.
    """
    sums, weights = (margin_totals - state.margin_totals).T
    is_visited = weights >= _MIN_MARGIN_WEIGHT
    recent_margins = np.divide(sums, weights, out=state.recent_margins.copy(), where=is_visited)
    is_skipped = ~is_visited & (state.visit_counts > 0)
    skipped_terms = np.stack([recent_margins * is_skipped, is_skipped], 1)
    return PruningState(recent_margins, state.visit_counts + is_visited, margin_totals + skipped_terms)


def _rank_within_classes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the (N,) fraction of each example's class that precedes it. Ties keep their order."""
    class_sizes = np.bincount(labels)
    ranks = np.empty(len(values))
    ranks[np.lexsort((values, labels))] = np.arange(len(values))
    return (ranks - (class_sizes.cumsum() - class_sizes)[labels]) / class_sizes[labels]
