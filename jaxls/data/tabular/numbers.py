"""Parses columns of numbers, with either decimal mark and with digit grouping, currency and percent signs."""

import contextlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxls.errors import InputError

MISSING_CELLS = frozenset(("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"))
MISSING_NUMBER_CELLS = MISSING_CELLS | {"-", "--", "–", "—", ".", "na", "None", "none", "#DIV/0!", "#VALUE!", "#NUM!"}
_MISSING_NUMBER_ARRAY = pa.array(sorted(MISSING_NUMBER_CELLS))
_SAMPLE_ROW_COUNT = 1000
# A column with more distinct numbers than this has mistyped numbers if few of its distinct values are words.
_MAX_NUMBERED_CATEGORY_COUNT = 15
_MAX_MISTYPED_VALUE_COUNT, _MAX_MISTYPED_FRACTION = 3, 0.02
_NUMBER_TEMPLATE = (
    r"^[-+]?((\d+|[1-9]\d?\d?([{group}]\d\d)*([{group}]\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?%?$"
)
_NUMBER_PATTERNS = {mark: _NUMBER_TEMPLATE.format(mark=mark, group=group) for mark, group in (".,", ",.")}
_REPLACEMENTS = (
    (r"^'|\p{Sc}\p{Zs}?|\p{Zs}\p{Sc}", ""),
    ("−", "-"),
    (r"^\((.*)\)$", r"-\1"),  # an accountant's negative number
    (r"^([\d.,]+)-$", r"-\1"),
    (r"[\p{Zs}'’](\d\d\d|%)", r"\1"),
)


def is_text(column: pa.Array) -> bool:
    """Returns whether `column` holds strings."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def find_decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """Returns the only decimal mark that the first rows of `columns` unambiguously use, if there is one."""
    samples = [column[:_SAMPLE_ROW_COUNT].cast(pa.large_string()) for column in columns if is_text(column)]
    cells = pa.chunked_array(samples, pa.large_string()).unique().drop_null()
    return _select_mark(_match_formats(_remove_decoration(cells)))


def parse_numbers(column: pa.Array, name: str, decimal_mark: str | None, *, required: bool) -> np.ndarray | None:
    """Returns (N,) float64 with NaN for missing values, or `None` if the strings in `column` are not numbers.

    Args:
        column: N strings.
        name: Describes the column in error messages.
        decimal_mark: The table's, which decides what 1,234 means if no other value in the column does.
        required: Raises `InputError` instead of returning `None`.
    """
    if decimal_mark != ",":
        with contextlib.suppress(pa.ArrowInvalid):
            _cast_plain_numbers(column[:_SAMPLE_ROW_COUNT])  # a cast that fails is slow
            return _cast_plain_numbers(column)
    encoded = _mask_missing(column).dictionary_encode()
    cells = _remove_decoration(encoded.dictionary)
    matches = _match_formats(cells)
    (word_ids,) = np.nonzero(~(matches["."] | matches[","]))
    if len(word_ids):
        number_count = len(cells) - len(word_ids)
        has_few_words = len(word_ids) <= max(_MAX_MISTYPED_VALUE_COUNT, _MAX_MISTYPED_FRACTION * len(cells))
        if required or (number_count > _MAX_NUMBERED_CATEGORY_COUNT and has_few_words):
            word = encoded.dictionary[word_ids[0]].as_py()
            raise InputError(f"{name} holds numbers, but also {word[:60]!r}; correct or empty such cells")
        return None
    mark = _select_mark(matches) or decimal_mark
    is_ambiguous = matches["."] & matches[","] & pc.match_substring(cells, ",").to_numpy(False)
    if mark is None and is_ambiguous.any():
        cell = encoded.dictionary[is_ambiguous.argmax()].as_py()
        raise InputError(f"{name} has {cell!r}, whose comma may be a decimal mark or group digits; save it without one")
    has_decimal_comma = matches[","] if mark == "," else ~matches["."]
    without_groups = pc.if_else(
        has_decimal_comma,
        pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."),
        pc.replace_substring(cells, ",", ""),
    )
    values = pc.utf8_rtrim(without_groups, "%").cast(pa.float64())
    values = pc.if_else(pc.ends_with(cells, "%"), pc.divide(values, 100), values)
    return values.take(encoded.indices).to_numpy(False)


def _mask_missing(column: pa.Array) -> pa.Array:
    is_missing = pc.is_in(column, _MISSING_NUMBER_ARRAY)
    return pc.if_else(is_missing, None, column) if is_missing.true_count else column


def _cast_plain_numbers(column: pa.Array) -> np.ndarray:
    return _mask_missing(column).cast(pa.float64()).to_numpy(False)


def _remove_decoration(cells: pa.Array) -> pa.Array:
    if pc.match_substring_regex(cells, r"[^\w.,+-]|-$").true_count:
        cells = pc.utf8_normalize(cells, "NFKC")
        for pattern, replacement in _REPLACEMENTS:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _match_formats(cells: pa.Array) -> dict[str, np.ndarray]:
    """Returns, for each decimal mark, which `cells` are numbers with that mark."""
    return {
        mark: pc.match_substring_regex(cells, pattern).to_numpy(False) for mark, pattern in _NUMBER_PATTERNS.items()
    }


def _select_mark(matches: dict[str, np.ndarray]) -> str | None:
    marks = [mark for mark, other_mark in (".,", ",.") if (matches[mark] & ~matches[other_mark]).any()]
    return marks[0] if len(marks) == 1 else None
