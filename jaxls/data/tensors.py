"""Converts the objects of other libraries to NumPy arrays, without importing those libraries."""

from typing import Any

import numpy as np

from jaxls.errors import InputError


def is_table(value: Any) -> bool:
    """Returns whether `value` has named columns, as a pandas or Polars DataFrame and an Arrow table do."""
    return hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__")


def convert_to_array(values: Any, array_name: str) -> np.ndarray:
    """Returns `values` as an array, which errors call `array_name`.

    It also takes PyTorch tensors of any dtype and device, with or without gradients, and Python objects, which is how
    pandas holds strings and mixed columns.
    """
    try:
        if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
            values = list(map(_detach_tensor, values))
        array = np.asarray(_detach_tensor(values))
        if array.dtype == object and len({isinstance(value, str) for value in array.flat}) == 1:
            return np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{array_name} cannot be converted to an array: {error}") from error
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def _detach_tensor(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
