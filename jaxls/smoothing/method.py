"""The `Method` interface of all smoothing methods, and the function that builds one from callbacks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxls.errors import InputError
from jaxls.smoothing.arguments import check_extras_read, gather_global_batch, make_batch
from jaxls.smoothing.batch import Batch, Task
from jaxls.smoothing.loss import Reduction, divide_or_zero, reduce_losses, sum_globally
from jaxls.smoothing.memory import check_state_size
from jaxls.smoothing.sharding import call_with_auto_axes, get_example_spec, get_spec, get_target_spec


class State(NamedTuple):
    """A method's state, which is a pytree of arrays.

    Attributes:
        classes: The (K,) class indices. Their static shape gives `targets` the class count when there are no logits.
        learned: The pytree that `init_fn` returns, and that `update_fn` and `end_epoch_fn` update.
    """

    classes: Array
    learned: Any


class Terms(NamedTuple):
    """An unreduced loss. Summing `losses * weights` and `weights` over microbatches gives the full batch's mean.

    Attributes:
        losses: The unweighted per-example losses, with the leading dimensions of the logits.
        weights: The caller's weights times those of `weight_fn`, with the same shape.
    """

    losses: Array
    weights: Array


class Method(NamedTuple):
    """A smoothing method: pure functions that work under `jit`, `grad`, `vmap`, `scan`, `pmap` and `shard_map`.

    `logits` are (..., K). `labels` are (...) class indices or (..., K) distributions. `ids` are the (...) indices of
    the examples in the dataset, `key` is a PRNG key, and `step` is the optimizer step, which schedules require.

    Attributes:
        init: `(num_classes, num_examples=None, num_epochs=None, class_counts=None) -> state`. See `Task`.
        loss: `(state, logits, labels, *, ids, key, step, weights, ignore_index, axis, reduction, axis_name,
            **extras) -> (loss, state)`. The keywords are optional; `cross_entropy` documents those that it also takes.
        terms: Takes the arguments of `loss` except `reduction`, and returns `(Terms, state)`.
        end_epoch: `(state) -> state`. Call it after each epoch.
        targets: `(state, labels, *, logits, ids, key, step, axis, **extras)`. Returns the (..., K) training targets.
        soft_labels: `(state)`. Returns the (K, K) soft-label matrix, or `None` if the method has none.
        remembers_examples: Whether the state has a row per example, which is incompatible with Mixup and CutMix.
    """

    init: Callable[..., State]
    loss: Callable[..., tuple[Array, State]]
    terms: Callable[..., tuple[Terms, State]]
    end_epoch: Callable[[State], State]
    targets: Callable[..., Array]
    soft_labels: Callable[[State], Array | None]
    remembers_examples: bool


def method(
    target_fn: Callable[[Any, Batch], Array],
    *,
    init_fn: Callable[[Task], Any] = lambda task: (),
    update_fn: Callable[[Any, Batch, Array], Any] | None = None,
    end_epoch_fn: Callable[[Any], Any] = lambda learned: learned,
    loss_fn: Callable[[Any, Batch, Array], Array] = lambda learned, batch, targets: batch.cross_entropy(targets),
    weight_fn: Callable[[Any, Batch, Array], Array] | None = None,
    soft_labels_fn: Callable[[Any], Array | None] = lambda learned: None,
    differentiable_targets: bool = False,
    remembers_examples: bool = False,
) -> Method:
    """Builds a method from a target function and optional callbacks.

    Args:
        target_fn: `(learned, batch)`. Returns the (B, K) targets.
        init_fn: `(task)`. Returns the initial value of `learned`, which may be any pytree of arrays.
        update_fn: `(learned, batch, targets)`. Returns the next `learned`. Every device receives the global batch.
        end_epoch_fn: `(learned)`. Returns `learned` for the next epoch.
        loss_fn: `(learned, batch, targets)`. Returns the (B,) losses; the default is the cross-entropy to `targets`.
        weight_fn: `(learned, batch, targets)`. Returns (B,) weights, which are relative within the batch.
        soft_labels_fn: `(learned)`. Returns a (K, K) matrix with one row per true class, for plots and for `prior`.
        differentiable_targets: Whether gradients flow through the targets.
        remembers_examples: Whether `learned` has a row per example. The trainer then rejects Mixup and CutMix.

    Returns:
        A `Method` that adds input validation, weights, reductions and multi-device support to the callbacks.

    >>> toward_class_0 = method(lambda learned, batch: (0.75 * batch.labels).at[:, 0].add(0.25))
    >>> toward_class_0.targets(toward_class_0.init(num_classes=3), 2)
    Array([0.25, 0.  , 0.75], dtype=float32)
    """

    def init(
        num_classes: int,
        num_examples: int | None = None,
        num_epochs: int | None = None,
        class_counts: ArrayLike | None = None,
    ) -> State:
        sizes = {"num_classes": num_classes, "num_examples": num_examples, "num_epochs": num_epochs}
        for name, size in sizes.items():
            if size is not None and size < 1:
                raise InputError(f"{name} must be at least 1, not {size}")
        init_learned = functools.partial(init_fn, Task({**sizes, "class_counts": class_counts}))
        check_state_size(jax.eval_shape(init_learned))
        # Distinct buffers can be donated, and strongly typed leaves avoid a retrace after the first update.
        learned = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), init_learned())
        return State(jnp.asarray(np.arange(num_classes, dtype=np.int32)), learned)

    def apply_target_fn(state: State, batch: Batch) -> Array:
        targets = target_fn(state.learned, batch)
        _check_shape("target_fn", targets, batch.examples.logits.shape)
        targets = targets.astype(batch.examples.logits.dtype)
        return targets if differentiable_targets else lax.stop_gradient(targets)

    def apply_callbacks(state: State, batch: Batch) -> tuple[Terms, State]:
        targets = apply_target_fn(state, batch)
        losses, weights = loss_fn(state.learned, batch, targets), batch.examples.weights
        _check_shape("loss_fn", losses, weights.shape)
        if weight_fn is not None:
            weights *= lax.stop_gradient(weight_fn(state.learned, batch, targets))
        if update_fn is not None:
            learned = update_fn(state.learned, *gather_global_batch(batch, targets))
            learned = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), learned, state.learned)
            state = state._replace(learned=learned)
        check_extras_read(batch.extras)
        # An ignored example's placeholder values may still give an infinite loss, and 0 × inf is NaN.
        losses = jnp.where(weights == 0, 0, losses)
        return Terms(losses.reshape(batch.examples.shape), weights.reshape(batch.examples.shape)), state

    def compute_terms(state: State, logits: ArrayLike, labels: ArrayLike, **arguments: Any) -> tuple[Terms, State]:
        def compute(state: State, arguments: dict[str, Any]) -> tuple[Terms, State]:
            return apply_callbacks(state, make_batch(state.classes.shape[-1], **arguments))

        out_specs = get_example_spec(logits, labels, arguments.get("axis", -1)), jax.tree.map(get_spec, state)
        return call_with_auto_axes(compute, out_specs, state, {"logits": logits, "labels": labels, **arguments})

    def compute_loss(
        state: State, logits: ArrayLike, labels: ArrayLike, *, reduction: Reduction = "mean", **arguments: Any
    ) -> tuple[Array, State]:
        def compute(state: State, arguments: dict[str, Any]) -> tuple[Array, State]:
            batch = make_batch(state.classes.shape[-1], **arguments)
            (losses, weights), state = apply_callbacks(state, batch)
            if weight_fn is not None:
                # The weights of `weight_fn` are relative: rescale them to the total of the caller's weights.
                weights *= divide_or_zero(
                    sum_globally(batch.weights, batch.axis_name), sum_globally(weights, batch.axis_name)
                )
            return reduce_losses(losses, weights, reduction, batch.axis_name), state

        example_spec = get_example_spec(logits, labels, arguments.get("axis", -1))
        out_specs = example_spec if reduction == "none" else PartitionSpec(), jax.tree.map(get_spec, state)
        return call_with_auto_axes(compute, out_specs, state, {"logits": logits, "labels": labels, **arguments})

    def compute_targets(state: State, labels: ArrayLike, **arguments: Any) -> Array:
        out_spec = get_target_spec(arguments.get("logits"), labels, arguments.get("axis", -1))
        return call_with_auto_axes(compute_auto_targets, out_spec, state, {"labels": labels, **arguments})

    def compute_auto_targets(state: State, arguments: dict[str, Any]) -> Array:
        batch = make_batch(state.classes.shape[-1], **arguments)
        targets = jnp.where(jnp.isnan(batch.examples.weights)[:, None], jnp.nan, apply_target_fn(state, batch))
        if batch.extras.list_unread():
            # Another callback may read these extras, so trace all callbacks, with placeholders for omitted arguments.
            ids = jnp.zeros(len(targets), jnp.int32)
            placeholders = {"logits": batch.examples.logits, "ids": ids, "key": jax.random.key(0), "step": 0}
            jax.eval_shape(lambda: apply_callbacks(state, dataclasses.replace(batch, arguments=placeholders)))
        return jnp.moveaxis(targets.reshape(*batch.examples.shape, batch.num_classes), -1, arguments.get("axis", -1))

    return Method(
        init=init,
        loss=compute_loss,
        terms=compute_terms,
        end_epoch=lambda state: state._replace(learned=end_epoch_fn(state.learned)),
        targets=compute_targets,
        soft_labels=lambda state: soft_labels_fn(state.learned),
        remembers_examples=remembers_examples,
    )


def _check_shape(name: str, result: Any, shape: tuple[int, ...]) -> None:
    if getattr(result, "shape", None) != shape:
        raise InputError(f"{name} must return an array of shape {shape}, not {getattr(result, 'shape', result)}")
