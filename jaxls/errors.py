"""The exceptions that a command prints as one line, and helpers that format their messages."""

import difflib
import tempfile
from collections.abc import Iterable, Sequence

_MAX_LISTED_CHARACTERS = 600


class InputError(ValueError):
    """The user's input is invalid."""


class TransientError(InputError):
    """Storage or the network has failed, and the same command may succeed later."""


class DamagedFileError(InputError):
    """A file is truncated or corrupt."""


class ChangedInputsError(InputError):
    """The data, code or files that a stored run depends on have changed since it began."""

    def __init__(self, inputs: Sequence[str], path: str) -> None:
        super().__init__(
            f"{', '.join(inputs)} changed since the run in {path} began; "
            "choose another --workdir, or delete the run to train it again"
        )
        self.inputs, self.path = inputs, path


class DivergenceError(InputError):
    """Training produced a non-finite loss or non-finite variables."""


class TrainingInterrupted(Exception):
    """A signal interrupted training, and a checkpoint was saved."""

    def __init__(self, signal: int, step: int) -> None:
        self.signal, self.step = signal, step


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Returns an error for an unknown `name` of a `kind`, which suggests the closest of `known_names` or lists them."""
    known_names = list(known_names)
    if close_matches := difflib.get_close_matches(name.lower(), known_names, n=1):
        return InputError(f"unknown {kind} {name[:100]!r}; did you mean {close_matches[0]!r}?")
    return InputError(
        f"unknown {kind} {name[:100]!r}; "
        + (f"choose from {abbreviate_names(known_names)}" if known_names else "there are none")
    )


def abbreviate_names(names: Sequence[str], max_characters: int = _MAX_LISTED_CHARACTERS, separator: str = ", ") -> str:
    """Returns the leading `names` that fit in `max_characters`, joined by `separator`, and a count of the rest."""
    text = ""
    for index, name in enumerate(names):
        if index and len(text) + len(separator) + len(name) > max_characters:
            return f"{text}{separator}and {len(names) - index:,} more"
        text += separator * bool(index) + name[:max_characters]
    return text


def summarize_items(items: Sequence[str]) -> str:
    """Returns `items` joined for an error message. A long list is truncated, and written whole to a temporary file."""
    summary = abbreviate_names(items, separator="; ")
    return summary if summary == "; ".join(items) else f"{summary}; all are listed in {write_error_details(items)}"


def write_error_details(lines: Iterable[str]) -> str:
    """Writes `lines` to a new temporary file, and returns its path."""
    with tempfile.NamedTemporaryFile(
        "w", -1, "utf-8", prefix="jaxls-error-", suffix=".txt", delete=False, errors="replace"
    ) as file:
        file.writelines(f"{line}\n" for line in lines)
    return file.name
