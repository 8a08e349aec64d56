"""Reads CIFAR's Python pickles without executing the callables that they reference."""

import io
import pickle
from typing import Any

import numpy as np


class _NumpyStub:
    """Replaces NumPy's array and dtype constructors, which are unsafe on untrusted input."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_uint8_array(self) -> np.ndarray:
        if self.state is None:  # protocol 5
            buffer, _, shape, order = self.arguments[:4]
        else:
            _, shape, _, is_fortran, buffer = self.state
            order = "F" if is_fortran else "C"
        return np.frombuffer(buffer, np.uint8).reshape(shape, order=order)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer"):
            return _NumpyStub
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes at protocol 2
            return lambda text, encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_records(content: bytes, label_fields: tuple[str, ...]) -> np.ndarray:
    """Returns a pickled batch in the binary format: (N, len(label_fields) + 3072) uint8 labels and pixels."""
    fields = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
    fields = {key.decode() if isinstance(key, bytes) else key: value for key, value in fields.items()}
    return np.column_stack(
        [*(np.array(fields[name], np.uint8) for name in label_fields), fields["data"].to_uint8_array()]
    )
