"""Numeric options of a method, which are constants or schedules of the optimizer step."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxls.errors import InputError
from jaxls.smoothing.sharding import replicate_on_context_mesh

if TYPE_CHECKING:
    from jaxls.smoothing.batch import Batch

type ScalarOrSchedule = ArrayLike | Callable[[Any], ArrayLike]


def check_range(name: str, value: Any, low: float = 0, high: float = math.inf, *, exclude_low: bool = False) -> None:
    """Raises `InputError` unless `value` is traced, or a finite scalar in [low, high]; (low, high] if `exclude_low`."""
    if isinstance(value, jax.core.Tracer):
        return
    number = np.asarray(value)
    if number.ndim or number.dtype.kind in "bOSUc" or not np.isfinite(number):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    if number < low or (exclude_low and number == low):
        raise InputError(f"{name} must be {'above' if exclude_low else 'at least'} {low}, not {value}")
    if number > high:
        raise InputError(f"{name} must be at most {high}, not {value}")


def check_boolean(name: str, value: Any) -> None:
    """Raises `InputError` unless `value` is a `bool`."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}")


def make_option_fn(
    name: str, value: ScalarOrSchedule, low: float = 0, high: float = math.inf, *, exclude_low: bool = False
) -> Callable[[Batch], Any]:
    """Returns a function from a batch to the option's value. A constant is validated with `check_range`."""
    if callable(value):
        return lambda batch: value(batch.step)
    check_range(name, value, low, high, exclude_low=exclude_low)
    return lambda batch: replicate_on_context_mesh(value)
