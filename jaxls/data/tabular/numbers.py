"""Parses columns of numbers, with either decimal mark and with digit grouping, currency and percent signs."""

import contextlib
import re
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
_MIN_PLACEHOLDER_COUNT = 5
_CODE_PATTERN = re.compile(r"[A-Za-z]{1,3}[-. ]?\d[\w.]*|\d{2,}[A-Z]")  # such as V45 or 221B, among codes such as 130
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


def find_placeholders(column: pa.Array) -> list[str]:
    """Returns the few words, such as "unknown", that fill too many rows of a column of numbers to be mistakes."""
    cells = _Cells(column)
    words = cells.list_words()
    if len(words) > _MAX_MISTYPED_VALUE_COUNT or not cells.are_stray(words):
        return []
    row_count = pc.is_in(column, pa.array(words)).true_count
    return sorted(words) if row_count >= max(_MIN_PLACEHOLDER_COUNT, _MAX_MISTYPED_FRACTION * len(column)) else []


def infer_numbers(
    column: pa.Array, description: str, decimal_mark: str | None, version: int
) -> tuple[np.ndarray | None, str | None]:
    """Returns the N strings in `column` as float64, or `None` if they are not numbers, and their decimal mark.

    Args:
        column: N strings.
        description: Describes the column in error messages.
        decimal_mark: The table's, which decides what 1,234 means if no other value in the column does.
        version: `DataRules.table_version`. Version 1 reads 1.234 € as a fraction.
    """
    if decimal_mark != "," and (numbers := _cast_plain_numbers(column)) is not None:
        return numbers, decimal_mark
    cells = _Cells(column)
    if words := cells.list_words():
        if cells.are_stray(words):
            raise InputError(
                f"{description} holds numbers, but also {words[0][:60]!r}; correct or empty such cells, "
                "or name the column in --categorical_columns"
            )
        return None, None
    mark = _select_mark(cells.matches) or decimal_mark or (cells.infer_mark(description) if version > 1 else None)
    return cells.convert(mark, description), mark


def parse_numbers(column: pa.Array, description: str, decimal_mark: str | None) -> np.ndarray:
    """Returns N strings as float64, with NaN for missing values. `decimal_mark` decides what 1,234 means."""
    if decimal_mark != "," and (numbers := _cast_plain_numbers(column)) is not None:
        return numbers
    cells = _Cells(column)
    if words := cells.list_words():
        raise InputError(f"{description} holds numbers, but also {words[0][:60]!r}; correct or empty such cells")
    return cells.convert(_select_mark(cells.matches) or decimal_mark, description)


class _Cells:
    """Holds the distinct strings of a column, and which of them are numbers with each decimal mark."""

    def __init__(self, column: pa.Array) -> None:
        self._encoded = _mask_missing(column).dictionary_encode()
        self.plain = _remove_decoration(self._encoded.dictionary)
        self.matches = _match_formats(self.plain)

    def list_words(self) -> list[str]:
        """Returns the strings that are not numbers."""
        return self._encoded.dictionary.filter(~(self.matches["."] | self.matches[","])).to_pylist()

    def are_stray(self, words: list[str]) -> bool:
        """Returns whether `words` are a few among many distinct numbers, and not codes."""
        return (
            0 < len(words) <= max(_MAX_MISTYPED_VALUE_COUNT, _MAX_MISTYPED_FRACTION * len(self.plain))
            and len(self.plain) - len(words) > _MAX_NUMBERED_CATEGORY_COUNT
            and not any(map(_CODE_PATTERN.fullmatch, words))
        )

    def infer_mark(self, description: str) -> str | None:
        """Returns the decimal mark of a column in which every separator has three digits after it."""
        cells = self._encoded.dictionary
        # Numbers that are formatted to three decimals include no integers.
        has_integers = pc.match_substring_regex(self.plain, r"^-?[1-9]\d*$").true_count > 0
        has_many_values = len(cells) > _MAX_NUMBERED_CATEGORY_COUNT
        if pc.match_substring_regex(cells, r"^[-(]?[$£¥₹].*,").true_count:
            return "."
        if has_integers and has_many_values and pc.match_substring(cells, ",").true_count:
            return "."
        if len(amounts := cells.filter(pc.match_substring_regex(cells, r"\..*€|€.*\."))):
            if has_integers:
                return ","
            raise _make_ambiguity_error(description, amounts[0].as_py(), "point")
        return None

    def convert(self, mark: str | None, description: str) -> np.ndarray:
        """Returns the (N,) float64 values. `mark` applies to the strings that are numbers with either mark."""
        cells, matches = self.plain, self.matches
        is_ambiguous = matches["."] & matches[","] & pc.match_substring(cells, ",").to_numpy(False)
        if mark is None and is_ambiguous.any():
            raise _make_ambiguity_error(description, self._encoded.dictionary[is_ambiguous.argmax()].as_py(), "comma")
        has_decimal_comma = matches[","] if mark == "," else ~matches["."]
        without_groups = pc.if_else(
            has_decimal_comma,
            pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."),
            pc.replace_substring(cells, ",", ""),
        )
        values = pc.utf8_rtrim(without_groups, "%").cast(pa.float64())
        values = pc.if_else(pc.ends_with(cells, "%"), pc.divide(values, 100), values)
        return values.take(self._encoded.indices).to_numpy(False)


def _make_ambiguity_error(description: str, cell: str, separator_name: str) -> InputError:
    return InputError(
        f"{description} has {cell!r}, whose {separator_name} may be a decimal mark or group digits; save it without one"
    )


def _mask_missing(column: pa.Array) -> pa.Array:
    is_missing = pc.is_in(column, _MISSING_NUMBER_ARRAY)
    return pc.if_else(is_missing, None, column) if is_missing.true_count else column


def _cast_plain_numbers(column: pa.Array) -> np.ndarray | None:
    with contextlib.suppress(pa.ArrowInvalid):
        _mask_missing(column[:_SAMPLE_ROW_COUNT]).cast(pa.float64())  # a cast that fails is slow
        return _mask_missing(column).cast(pa.float64()).to_numpy(False)
    return None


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
