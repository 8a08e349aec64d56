"""Validates logits, labels and weights."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxls.errors import InputError

# The maximum of |sum - 1| for a row of float labels. A bfloat16 softmax can have an error of 0.01.
_SUM_TOLERANCE = 0.02
_BINARY_HINT = "for a binary or multi-label head, use binary_cross_entropy"


class Examples(NamedTuple):
    """Validated inputs. The logits and labels of zero-weight examples are sanitized."""

    shape: tuple[int, ...]  # the caller's leading dimensions
    logits: Array  # (..., K), float32 or wider; -inf for a masked class
    labels: Array  # (...) indices or (..., K) distributions
    weights: Array  # (...); NaN where a traced label is out of range, which propagates to the loss and gradient

    def flatten(self) -> Examples:
        """Returns the arrays with their leading dimensions flattened to one, of size B."""
        size, ndim = math.prod(self.shape), len(self.shape)
        return Examples(self.shape, *(values.reshape(size, *values.shape[ndim:]) for values in self[1:]))


def validate_examples(
    logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, ignore_index: int | None, axis: int = -1
) -> Examples:
    """Validates the arguments of `cross_entropy`, which documents them, and moves the class axis to the end."""
    logits, labels = jnp.asarray(logits), convert_labels(labels)
    if not -logits.ndim <= axis < logits.ndim:
        raise InputError(f"logits must have a class axis at axis={axis}, not shape {logits.shape}")
    logits_shape = logits.shape
    logits = upcast_logits(jnp.moveaxis(logits, axis, -1))
    shape, num_classes = logits.shape[:-1], logits.shape[-1]
    if num_classes == 1:
        raise make_one_class_error("logits", logits_shape)
    if labels.shape != (shape if is_integer_array(labels) else logits_shape):
        raise InputError(
            f"logits of shape {logits_shape} need integer labels of shape {shape} or float labels of shape "
            f"{logits_shape}, not {labels.dtype} labels of shape {labels.shape}"
            + f"; {_BINARY_HINT}"
            * (labels.shape == logits_shape)
        )
    if is_integer_array(labels):
        labels, weights = validate_indices(labels, num_classes, weights, ignore_index, logits.dtype)
    elif ignore_index is not None:
        raise InputError(f"ignore_index={ignore_index} needs integer labels; with float labels, pass weights of zero")
    else:
        weights = broadcast_weights(weights, shape)
        check_distributions(labels, weights, axis)
        weights = jnp.asarray(weights, logits.dtype)
        labels = jnp.moveaxis(jnp.asarray(labels, logits.dtype), axis, -1)
        labels = jnp.where(weights[..., None] != 0, labels, 1 / num_classes)
    return Examples(shape, jnp.where(weights[..., None] != 0, logits, 0), labels, weights)


def validate_indices(
    labels: Any, num_classes: int, weights: ArrayLike | None, ignore_index: int | None, dtype: np.dtype
) -> tuple[Array, Array]:
    """Returns the integer `labels` and their weights in `dtype`, as `Examples` holds them."""
    weights = broadcast_weights(weights, labels.shape)
    if ignore_index is not None:
        xp = get_array_namespace(labels, weights)
        weights = xp.where(xp.asarray(labels, int) == ignore_index, 0, weights)
    labels, valid = sanitize_indices("label", labels, num_classes, mask=weights != 0)
    return labels, jnp.where(valid, jnp.asarray(weights, dtype), jnp.nan)


def upcast_logits(logits: Array) -> Array:
    """Returns `logits` in float32 or wider, with -inf in place of the lowest finite value of their float dtype."""
    upcast = logits.astype(get_accumulation_dtype(logits))
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        return upcast
    return jnp.where(logits == jnp.finfo(logits.dtype).min, -jnp.inf, upcast)


def convert_labels(labels: Any) -> Any:
    """Returns `labels` as a NumPy or JAX array, which must have an integer or floating dtype."""
    labels = convert_to_array(labels)
    if not (is_integer_array(labels) or jnp.issubdtype(labels.dtype, jnp.floating)):
        raise InputError(
            f"labels must be integers (class indices) or floats (distributions), not {labels.dtype}"
            + f"; {_BINARY_HINT}" * (labels.dtype == bool)
        )
    return labels


def check_distributions(labels: Any, weights: Any | None, axis: int = -1) -> None:
    """Raises `InputError` if float `labels` have one class, or are concrete and not distributions along `axis`.

    Rows of weight zero are not checked. If `weights` is `None`, all-zero rows are treated as padding.
    """
    if labels.shape[axis] == 1:
        raise make_one_class_error("float labels", labels.shape)
    if get_array_namespace(labels, weights) is jnp or not labels.size:
        return
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        sums, minima = np.asarray(labels.sum(axis, np.float32)), np.asarray(labels.min(axis), np.float32)
    is_checked = (sums != 0) | (minima != 0) if weights is None else np.asarray(weights) != 0
    if (is_negative := is_checked & (minima < 0)).any():
        raise InputError(
            f"float labels are distributions and must not be negative, but one is {minima[is_negative][0]:g}"
        )
    if (is_invalid := is_checked & ~(np.abs(sums - 1) <= _SUM_TOLERANCE)).any():
        raise InputError(
            f"float labels are distributions and must sum to 1, but a row sums to {sums[is_invalid][0]:g}; "
            f"divide counts by their sum, and give padded rows a weight of zero; {_BINARY_HINT}"
        )


def is_integer_array(values: Array) -> bool:
    return bool(jnp.issubdtype(values.dtype, jnp.integer))


def get_accumulation_dtype(values: Array) -> np.dtype:
    """Returns float64 if `values` are float64 and x64 is enabled, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.float64 if values.dtype == np.float64 else np.float32)


def sanitize_indices(name: str, indices: Any, size: int, mask: Any = True) -> tuple[Array, Array]:
    """Replaces the `indices` outside [0, `size`) with 0.

    Args:
        name: The name of one index, for the error message.
        indices: Integers of any shape.
        size: The exclusive upper bound.
        mask: Booleans that broadcast to `indices`. Where it is false, any index is valid.

    Returns:
        The int32 indices and whether each is valid. An invalid concrete index raises `InputError` instead.
    """
    xp = get_array_namespace(indices, mask)
    indices = xp.asarray(indices, int)
    in_range = (indices >= 0) & (indices < size)
    valid = in_range | ~xp.asarray(mask)
    if xp is np and not valid.all():
        raise InputError(f"{name} {indices[~valid].flat[0]} is outside the range 0 to {size - 1}")
    return jnp.asarray(xp.where(in_range, indices, 0), jnp.int32), jnp.asarray(valid)


def get_array_namespace(*values: Any) -> Any:
    """Returns `jax.numpy` if any value is traced, else `numpy`, which keeps values concrete under `jit`."""
    return jnp if any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(values)) else np


def convert_to_array(values: Any) -> Any:
    """Returns a JAX array unchanged, and other `values` as an array that is concrete if they are."""
    return values if isinstance(values, Array) else get_array_namespace(values).asarray(values)


def broadcast_weights(weights: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    """Validates `weights`, which default to 1, and returns them as floats of `shape`."""
    xp = get_array_namespace(weights)
    values = xp.asarray(1 if weights is None else weights, float)
    if values.shape not in ((), shape):
        raise InputError(
            f"weights need one value for each example, shape {shape}, not {values.shape}; "
            "to weight by class, pass class_weights[labels]"
        )
    if xp is np and (values < 0).any():
        raise InputError(f"weights must not be negative, but one is {values[values < 0][0]:g}")
    return xp.broadcast_to(values, shape)


def make_one_class_error(name: str, shape: tuple[int, ...]) -> InputError:
    """Returns the error for an array `name` whose class axis has size 1."""
    return InputError(
        f"{name} of shape {shape} have one class, whose softmax is always 1 and has no gradient; {_BINARY_HINT}"
    )
