"""Converts labels in any common format to class names and indices."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from jaxls.errors import InputError, make_unknown_name_error


def normalize_class_name(name: str) -> str:
    """Returns `name` stripped and in Unicode NFC form, because macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode()).strip()


def simplify_name(name: str) -> str:
    """Returns `name` without case, spaces and underscores."""
    return "".join(normalize_class_name(name).casefold().replace("_", " ").split())


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Returns the unique `names`: integers in numeric order, and then the others in lexicographic order."""
    return sorted(set(names), key=lambda name: (0, int(name), name) if _is_integer(name) else (1, 0, name))


def convert_to_class_names(labels: np.ndarray, source_name: str) -> np.ndarray:
    """Returns the (N,) class names of `labels`.

    Args:
        labels: (N,), (N, 1) or (1, N) integers or strings, or (N, K) one-hot rows.
        source_name: The name of `labels` in error messages.
    """
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(
                f"{source_name} has shape {labels.shape} but is not one-hot; each example requires one class"
            )
        labels = labels.argmax(1)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise InputError(f"{source_name} must have one class per example, not {labels.dtype} of shape {labels.shape}")
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise InputError(f"{source_name} contains non-integer numbers, which are not valid class labels")
    values, inverse_indices = np.unique(
        labels.astype(np.int64) if labels.dtype.kind in "bf" else labels, return_inverse=True
    )
    texts = (value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values.tolist())
    return np.array([normalize_class_name(text) for text in texts], str)[inverse_indices]


def convert_to_class_indices(names: np.ndarray, class_names: Sequence[str], source_name: str) -> np.ndarray:
    """Returns the (N,) int32 indices of `names` in `class_names`.

    Args:
        names: (N,) class names.
        class_names: The K classes of the training data.
        source_name: The name of `names` in error messages.
    """
    index_by_name = {name: index for index, name in enumerate(class_names)}
    values, inverse_indices = np.unique(names, return_inverse=True)
    for name in values.tolist():
        if name not in index_by_name:
            error = make_unknown_name_error("class", name, index_by_name)
            raise InputError(f"{source_name} has a class that is not in the training data: {error}")
    return np.array([index_by_name[name] for name in values.tolist()], np.int32)[inverse_indices]


def check_no_unlabeled_marker(
    class_names: Sequence[str], source_name: str, advice: str = "remove those rows or rename it"
) -> None:
    """Raises `InputError` with `advice` if -1 is among `class_names` that are not a scale such as -1, 0 and 1."""
    is_scale = len(class_names) <= 2 or "-2" in class_names or set(class_names) == {"-1", "0", "1"}
    if "-1" in class_names and not is_scale:
        raise InputError(f"{source_name} contains -1, which may be a class or mean unlabeled; {advice}")


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal()
