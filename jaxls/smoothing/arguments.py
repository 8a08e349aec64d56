"""Builds a `Batch` from the arguments of a method call, and gathers per-device batches into the global batch."""

import difflib
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxls.errors import InputError
from jaxls.smoothing.batch import Batch, Extras
from jaxls.smoothing.examples import Examples, convert_labels, get_array_namespace, is_integer_array, validate_examples

_KEYWORDS = ("ids", "key", "step", "weights", "ignore_index", "axis", "reduction", "axis_name")
# Matches other libraries' names for the `weights` argument.
_WEIGHTS_SYNONYM = re.compile("mask|weight|where|valid|padding")


def make_batch(
    num_classes: int,
    labels: ArrayLike,
    *,
    logits: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    key: Array | None = None,
    step: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    axis: int = -1,
    axis_name: Any = None,
    **extras: Any,
) -> Batch:
    """Validates the arguments of a `Method` call, and flattens their leading dimensions into one batch axis."""
    values = convert_labels(labels)
    if has_logits := logits is not None:
        logits = jnp.asarray(logits)
    elif is_integer_array(values):
        logits = jnp.moveaxis(jnp.zeros((*values.shape, num_classes)), -1, axis)
    else:
        logits = jnp.zeros(values.shape)
    logits_shape, examples = logits.shape, validate_examples(logits, values, weights, ignore_index, axis).flatten()
    if examples.logits.shape[-1] != num_classes:
        raise InputError(
            f"state has num_classes={num_classes}, but the inputs have {examples.logits.shape[-1]} classes"
        )
    if ids is not None:
        ids = get_array_namespace(ids).asarray(ids)
        if not is_integer_array(ids) or ids.shape != examples.shape:
            raise InputError(f"ids must be integers of shape {examples.shape}, not {ids.dtype} of shape {ids.shape}")
        ids = ids.ravel()

    def flatten_extra(extra: Any) -> Any:
        if getattr(extra, "shape", None) == logits_shape:
            extra = jnp.moveaxis(extra, axis, -1)
        if not _is_per_example(extra, examples.shape):
            return extra
        rows = jnp.reshape(extra, (math.prod(examples.shape), *extra.shape[len(examples.shape) :]))
        has_weight = jnp.expand_dims(examples.weights != 0, range(1, rows.ndim))
        return jnp.where(has_weight, rows, jnp.zeros_like(rows))

    arguments = {"logits": examples.logits if has_logits else None, "ids": ids, "key": key, "step": step}
    return Batch(arguments, examples, Extras(jax.tree.map(flatten_extra, extras), set()), axis_name)


def check_extras_read(extras: Extras) -> None:
    """Raises `InputError` for a keyword that no callback has read; ignoring it could silently change the loss."""
    for name in extras.list_unread():
        matches = ["weights"] if _WEIGHTS_SYNONYM.search(name) else difflib.get_close_matches(name, _KEYWORDS, n=1)
        suggestion = f"did you mean {matches[0]}=?" if matches and matches[0] != name else ""
        raise InputError(
            f"{name}= is not an argument of this method; "
            + (suggestion or f"it takes {', '.join(_KEYWORDS)}, and the extras that its callbacks read")
        )


def gather_global_batch(batch: Batch, targets: Array) -> tuple[Batch, Array]:
    """Returns the global batch and its (B, K) targets, with gradients stopped. XLA eliminates unused gathers."""

    def gather_rows(rows: Any) -> Any:
        if not _is_per_example(rows, batch.weights.shape):
            return rows
        if batch.axis_name is None:
            return lax.stop_gradient(rows)
        # `all_gather` would fail the replication check of `shard_map`; a sum of padded buffers passes it.
        padded = jnp.zeros((lax.axis_size(batch.axis_name), *rows.shape), rows.dtype)
        padded = padded.at[lax.axis_index(batch.axis_name)].set(lax.stop_gradient(rows))
        return lax.psum(padded, batch.axis_name).astype(rows.dtype).reshape(-1, *rows.shape[1:])

    logits, labels, weights, ids, extras, targets = jax.tree.map(
        gather_rows, (*batch.examples[1:], batch.arguments["ids"], batch.extras.keywords, targets)
    )
    examples = Examples(weights.shape, logits, labels, weights)
    return Batch(
        {**batch.arguments, "logits": logits, "ids": ids}, examples, Extras(extras, batch.extras.read_names), None
    ), targets


def _is_per_example(value: Any, shape: tuple[int, ...]) -> bool:
    return hasattr(value, "shape") and value.shape[: len(shape)] == shape
