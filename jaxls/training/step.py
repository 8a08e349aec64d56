"""The training step: a pure function of state and batch, written for one device and one named axis."""

import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from jaxls.data.sampler import TrainBatch
from jaxls.runtime.data_parallel import DEVICE_AXIS
from jaxls.runtime.rng import RandomStream, make_example_keys, make_stream_key
from jaxls.smoothing.loss import cross_entropy, divide_or_zero
from jaxls.smoothing.method import Method, State, Terms
from jaxls.training.state import MetricSums, TrainState, get_averaged_fields


class Supervision(NamedTuple):
    """What the loss takes besides the labels. `None` omits a field."""

    class_weights: Any = None  # (K,)
    example_weights: Any = None  # (N,), by example id
    teacher_logits: Any = None  # (N, K), by example id

    def get_arguments(self, ids: Array, labels: Array) -> dict[str, Array]:
        """Returns the keywords of `Method.terms` for the examples `ids`, whose `labels` may be distributions."""
        factors = [] if self.example_weights is None else [self.example_weights[ids]]
        if self.class_weights is not None:
            factors.append(labels @ self.class_weights if labels.ndim > ids.ndim else self.class_weights[labels])
        arguments: dict[str, Any] = {"weights": math.prod(factors)} if factors else {}
        return arguments if self.teacher_logits is None else arguments | {"teacher_logits": self.teacher_logits[ids]}


def train_step(
    state: TrainState,
    batch: TrainBatch,
    *,
    graph: nnx.GraphDef[Any],
    method: Method,
    optimizer: optax.GradientTransformation,
    supervision: Supervision = Supervision(),  # noqa: B008
    ema_decay: float = 0,
    use_loops: bool = True,
) -> TrainState:
    """Returns the state after one update.

    Args:
        state: Replicated along `DEVICE_AXIS`.
        batch: This device's shard, (microbatches, examples, ...).
        graph: The model's structure.
        method: The smoothing method.
        optimizer: The optimizer.
        supervision: The weights and the teacher's logits.
        ema_decay: The decay per step of `state.averages`, if there are any.
        use_loops: Whether the microbatches may run in a loop, or must be unrolled.
    """
    chex.assert_rank(batch.ids, 2)
    chex.assert_tree_shape_prefix(batch, batch.ids.shape)
    smoothing_key, dropout_key = (
        jax.random.fold_in(make_stream_key(state.seed, stream), state.step)
        for stream in (RandomStream.SMOOTHING, RandomStream.DROPOUT)
    )
    params = state.variables.params

    def apply_method(logits: Array, examples: TrainBatch) -> tuple[Terms, State]:
        chex.assert_shape(logits, (*examples.ids.shape, len(state.method_state.classes)))
        arguments = {"ids": examples.ids, "key": smoothing_key, "step": state.step, "axis_name": DEVICE_AXIS}
        arguments |= supervision.get_arguments(examples.ids, examples.labels)
        return method.terms(state.method_state, logits, examples.labels, **arguments)

    def compute_loss_sum(params: optax.Params, microbatch: TrainBatch) -> tuple[Array, Any]:
        model = state.variables._replace(params=params).merge(graph)  # type: ignore[arg-type]
        logits = model(microbatch.inputs, make_example_keys(dropout_key, microbatch.ids))
        terms, _ = apply_method(logits, microbatch)
        batch_stats = nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))
        return (terms.losses * terms.weights).sum(), (logits, batch_stats)

    def accumulate_grads(grad_sum: optax.Updates, microbatch: TrainBatch) -> tuple[optax.Updates, Any]:
        grads, outputs = jax.grad(compute_loss_sum, has_aux=True)(params, microbatch)
        return optax.tree.add(grad_sum, grads), outputs

    # XLA optimizes a loop's body less well, and JAX keeps a loop of one iteration unless `unroll` exceeds its length.
    unroll = 1 if use_loops and len(batch.ids) > 1 else len(batch.ids) + 1
    grad_sum, (logits, batch_stats) = lax.scan(accumulate_grads, optax.tree.zeros_like(params), batch, unroll=unroll)

    # The method's state is updated once, from the whole batch, however that was split.
    terms, method_state = apply_method(logits, batch)
    sums = (grad_sum, (terms.losses * terms.weights).sum(), terms.weights.sum())
    grad_sum, loss_sum, weight_sum = lax.psum(sums, DEVICE_AXIS)
    grads = jax.tree.map(lambda leaf: divide_or_zero(leaf, weight_sum), grad_sum)
    updates, opt_state = optimizer.update(grads, state.opt_state, params)

    batch_stats = jax.tree.map(lambda values: values.mean(0), batch_stats)
    weights = None if supervision.example_weights is None else supervision.example_weights[batch.ids]
    nll, accuracy = cross_entropy(logits, batch.labels, weights=weights), _compute_accuracy(logits, batch, weights)
    batch_stats, nll, accuracy = lax.pmean((batch_stats, nll, accuracy), DEVICE_AXIS)
    ids, margins = lax.all_gather((batch.ids, _compute_margins(logits, batch)), DEVICE_AXIS)
    new_state = state._replace(
        step=state.step + 1,
        variables=state.variables._replace(params=optax.apply_updates(params, updates), batch_stats=batch_stats),
        opt_state=opt_state,
        method_state=method_state,
        margins=state.margins.at[ids].add(margins),
        metric_sums=optax.tree.add(state.metric_sums, MetricSums(divide_or_zero(loss_sum, weight_sum), nll, accuracy)),
        finite_step_count=state.finite_step_count + (jnp.isfinite(loss_sum) & (state.finite_step_count == state.step)),
    )
    if state.averages is not None:
        new_state = new_state._replace(averages=_update_averages(new_state, ema_decay))
    chex.assert_trees_all_equal_shapes(new_state, state)
    return new_state


def _update_averages(state: TrainState, decay: float) -> Any:
    """Returns the moving average of the variables, debiased so that the initial ones have no weight."""
    step_size = (1 - decay) / -jnp.expm1(state.step * math.log(decay))
    return optax.incremental_update(get_averaged_fields(state.variables), state.averages, step_size)


def _compute_accuracy(logits: Array, batch: TrainBatch, weights: Array | None) -> Array:
    """A mixed example counts as the class with the larger weight."""
    classes = batch.labels.argmax(-1) if batch.labels.ndim == logits.ndim else batch.labels
    is_correct = (logits.argmax(-1) == classes).astype(jnp.float32)
    return is_correct.mean() if weights is None else divide_or_zero((is_correct * weights).sum(), weights.sum())


def _compute_margins(logits: Array, batch: TrainBatch) -> Array:
    """Returns (..., 2) terms of the area under the margin (Pleiss 2020), weighted by the example's own class."""
    is_label = jax.nn.one_hot(batch.classes, logits.shape[-1], dtype=bool)
    margin = logits.sum(-1, where=is_label) - logits.max(-1, where=~is_label, initial=-jnp.inf)
    weight = batch.labels.sum(-1, where=is_label) if batch.labels.ndim == logits.ndim else jnp.ones_like(margin)
    return jnp.stack([weight * margin, weight], -1)
