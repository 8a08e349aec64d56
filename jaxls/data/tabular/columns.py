"""Determines which of a table's columns hold the labels, the splits and the ids."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxls.data.sources.layout import parse_split_name
from jaxls.data.sources.table_files import is_split_value
from jaxls.data.tabular.numbers import MISSING_NUMBER_CELLS, is_text
from jaxls.data.tabular.table import UNNAMED_PREFIX, Table, convert_to_text
from jaxls.errors import InputError, abbreviate_names

_LABEL_PATTERN = re.compile("labels?|target|class|outcome|y")
# Beside images these are labels, while in a table of features they may as well be features.
_IMAGE_LABEL_PATTERN = re.compile("(label|target|class|category) ?(name|id|index|idx)?|species|breed|diagnosis")
_SPLIT_PATTERN = re.compile("split|subset|partition|usage|(data ?)?set")
_ID_PATTERN = re.compile(r"(.* )?(id|uuid|guid)|id .*|index( level \d+)?|idx|row ?(id|names?|num(ber)?|no)?")
_MAX_CANDIDATE_CLASS_COUNT = 100


def split_words(name: str) -> str:
    """Returns a column's name in lower case, with spaces between its words: `PassengerId` gives "passenger id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_id_name(name: str) -> bool:
    """Returns whether `name` denotes an identifier, such as `id`, `user_id` or an unnamed index."""
    return name.startswith(UNNAMED_PREFIX) or bool(_ID_PATTERN.fullmatch(split_words(name)))


def is_label_name(name: str) -> bool:
    """Returns whether `name` contains a word that denotes labels."""
    return any(map(_LABEL_PATTERN.fullmatch, split_words(name).split()))


def find_split_column(table: Table, *, by_values: bool = True) -> str | None:
    """Returns the column whose values name the training split and other splits.

    It has a name such as `split`, or with `by_values` any name and no other values.
    """
    for name, column in table.columns.items():
        if _SPLIT_PATTERN.fullmatch(split_words(name)) and not pa.types.is_nested(column.type):
            cells = convert_to_text(column, name).unique()[:_MAX_CANDIDATE_CLASS_COUNT].to_pylist()
            if "train" in map(parse_split_name, cells):
                return name
    for name, column in table.columns.items() if by_values else ():
        if is_text(column) and not _LABEL_PATTERN.fullmatch(split_words(name)) and _holds_splits(column):
            return name
    return None


def _holds_splits(column: pa.Array) -> bool:
    for part in (column[:_MAX_CANDIDATE_CLASS_COUNT], column):
        cells = set(part.unique().drop_null()[:_MAX_CANDIDATE_CLASS_COUNT].to_pylist()) - MISSING_NUMBER_CELLS
        if not all(map(is_split_value, cells)):
            return False
    splits = set(map(parse_split_name, cells))
    return "train" in splits and len(splits) > 1


def select_label_columns(
    table: Table, file_column: str | None, test_columns: Collection[str] = (), class_names: Collection[str] = ()
) -> list[str]:
    """Returns the one column of labels, or several one-hot columns, or raises `InputError` with the candidates.

    Args:
        table: The training rows.
        file_column: The column of images, if any.
        test_columns: The columns of a test table. If it lacks exactly one column, that one holds the labels.
        class_names: The classes, if they are known from elsewhere.
    """
    excluded_names = (file_column, find_split_column(table), *table.image_columns)
    names = [name for name in table.columns if name not in excluded_names and not name.startswith(UNNAMED_PREFIX)]
    non_id_names = [name for name in names if not is_id_name(name)]
    has_x = table.find_column("x") is not None  # then y may be a coordinate
    test_words = set(map(split_words, test_columns))
    rules = [
        [name for name in names if split_words(name) in ("label", "labels", "target")],
        [name for name in names if class_names and _holds_classes(table, name, class_names)],
        [name for name in non_id_names if test_words and split_words(name) not in test_words],
        [
            name
            for name in names
            if _LABEL_PATTERN.fullmatch(split_words(name)) and not (split_words(name) == "y" and has_x)
        ],
        [name for name in names if name in table.class_names],
    ]
    if file_column is not None:
        rules += [[name for name in names if _IMAGE_LABEL_PATTERN.fullmatch(split_words(name))], non_id_names or names]
    if evident := next((matches for matches in rules if len(matches) == 1), None):
        return evident
    if file_column is not None and len(non_id_names) > 1 and read_one_hot(table, non_id_names) is not None:
        return non_id_names
    if not names:
        raise InputError(f"{table.name} has no column of labels; it has only {abbreviate_names([*table.columns])}")
    candidates = [name for name in names if _may_hold_classes(table.columns[name], table.row_count)] or names
    candidates = sorted(candidates, key=lambda name: (not is_label_name(name), name != names[-1]))
    numbering = "" if table.has_header else " (it has no header, so its columns are numbered from 1)"
    raise InputError(
        f"the label column of {table.name} is not evident{numbering}; "
        f"set --label_column to one of {abbreviate_names(candidates)}"
    )


def may_hold_image_labels(table: Table, name: str, class_names: Collection[str]) -> bool:
    """Returns whether a column of a held-out table has values, and is named like labels or holds `class_names`."""
    if pa.types.is_nested(table.columns[name].type) or set(table.get_cells(name)) <= MISSING_NUMBER_CELLS | {"-1"}:
        return False
    if is_label_name(name) or _IMAGE_LABEL_PATTERN.fullmatch(split_words(name)) or not table.has_header:
        return True
    return _holds_classes(table, name, class_names) and (
        len(table.columns) == 2 or not all(map(str.isdecimal, class_names))
    )


def read_one_hot(table: Table, names: Sequence[str]) -> np.ndarray | None:
    """Returns (N,) indices into `names` if each row has a 1 in exactly one of these columns, and 0 in the others."""
    is_one = []
    for name in names:
        if pa.types.is_nested(table.columns[name].type):
            return None
        cells = convert_to_text(table.columns[name], name)
        if pc.match_substring_regex(cells, r"^([01]([.,]0*)?|(?i)true|(?i)false)$").false_count:
            return None
        is_one.append(pc.match_substring_regex(cells, "^[1tT]").to_numpy(False))
    return np.argmax(is_one, 0) if (np.sum(is_one, 0) == 1).all() else None


def _holds_classes(table: Table, name: str, class_names: Collection[str]) -> bool:
    cells = set() if pa.types.is_nested(table.columns[name].type) else set(table.get_cells(name)) - {""}
    return len(cells) > 1 and {cell.lstrip("0") for cell in cells} <= {name.lstrip("0") for name in class_names}


def _may_hold_classes(column: pa.Array, row_count: int) -> bool:
    if pa.types.is_nested(column.type) or not 1 < len(values := column.unique()) < row_count:
        return False
    cells = values if is_text(values) else convert_to_text(values, "a column")
    has_fractions = pc.match_substring_regex(cells, r"^-?\d*[.,]\d*[1-9]\d*$").true_count
    return not has_fractions and len(values) <= max(_MAX_CANDIDATE_CLASS_COUNT, row_count // 10)
