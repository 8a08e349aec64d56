"""Recognizes the columns that identify a row, a group of rows or the label, none of which may be a feature."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxls.data.classes import simplify_name
from jaxls.data.tabular.cells import Categories, parse_categories
from jaxls.data.tabular.columns import is_id_name, split_words
from jaxls.data.tabular.table import UNNAMED_PREFIX, Table, convert_to_text

MIN_EVIDENCE_ROW_COUNT = 20  # in fewer rows, a feature may be distinct or match the labels by chance
_MIN_GROUP_COUNT = 5  # one for each fold
_MIN_UNNAMED_ID_COUNT = 10
_PERSONS = "patient|participant|subject|speaker|user|customer|cust|client|person|member|student|employee|respondent"
_RECORDS = "account|order|case|record|sample|loan|policy|invoice|serial|transaction"
_ID_PATTERN = re.compile(rf"({_PERSONS}|{_RECORDS}|photo|video)id|id({_PERSONS}|{_RECORDS})e?|identifier")
# These names may also belong to a count or a category, so the values decide.
_LIKELY_ID_PATTERN = re.compile(rf"({_PERSONS}|{_RECORDS})(no|nr|nbr|num|number|key)|{_PERSONS}|serial")
_PERSON_PATTERN = re.compile(_PERSONS)
_WORD_PATTERN = re.compile(
    r".*(oid|acid|valid|paid|lipid|fluid|liquid|solid|humid|grid|hybrid|covid|rapid|rigid|lucid|squid|medicaid)"
    r"|(.* )?((min|max)?bid|mid|aid|kid|lid)"
)
_ROW_NUMBER_PATTERN = re.compile(r"index.*|idx|row.*")


def is_identifier(table: Table, name: str) -> bool:
    """Returns whether a column holds ids, however its name is spelled: `customerid`, `CUST_NO` or `patient`."""
    words, column = split_words(name), table.columns[name]
    joined = words.replace(" ", "")
    if is_id_name(name) or _ID_PATTERN.fullmatch(joined):
        return True
    has_suffix = joined.endswith("id") and not _WORD_PATTERN.fullmatch(words)
    if pa.types.is_nested(column.type) or not (has_suffix or _LIKELY_ID_PATTERN.fullmatch(joined)):
        return False
    cells = convert_to_text(column.unique(), name)
    return len(cells) >= _MIN_UNNAMED_ID_COUNT and not pc.match_substring_regex(cells, r"^-?\d*[.,]\d*[1-9]").true_count


def find_name_column(table: Table) -> str | None:
    """Returns the first id column with a distinct value in each row. An unnamed index comes last."""
    names = sorted(
        (name for name in table.columns if is_identifier(table, name)),
        key=lambda name: name.startswith((UNNAMED_PREFIX, "__index")),
    )
    scalar_names = (name for name in names if not pa.types.is_nested(table.columns[name].type))
    return next((name for name in scalar_names if len(table.columns[name].unique()) == table.row_count), None)


def is_counter(values: np.ndarray, version: int) -> bool:
    """Returns whether `values` are nearly consecutive integers. For `version` 1, any increasing integers are too."""
    if len(np.unique(values[:MIN_EVIDENCE_ROW_COUNT])) < MIN_EVIDENCE_ROW_COUNT or (values != values.round()).any():
        return False
    if version == 1 and (np.diff(values) > 0).all():
        return True
    return bool(np.ptp(values) < 2 * len(values) and len(np.unique(values)) == len(values))


def is_one_to_one(values: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether each of the (N,) `values` occurs with one of the (N,) `labels`, and each label with one value."""
    for rows in (slice(0, 1000), slice(None)):  # the first rows refute most columns
        distinct_values, value_ids = np.unique(values[rows], return_inverse=True)
        label_ids = np.unique(labels[rows], return_inverse=True)[1]
        label_count = label_ids.max(initial=-1) + 1
        if not len(distinct_values) == label_count == len(np.unique(value_ids * label_count + label_ids)):
            return False
    return True


def copies_labels(values: np.ndarray, is_missing: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether the (N,) `values` rename the (N,) `labels`, apart from missing values in up to half the rows."""
    present_labels = labels[~is_missing]
    if len(labels) >= MIN_EVIDENCE_ROW_COUNT and is_one_to_one(values, labels):  # one class may be blank
        return True
    has_evidence = len(present_labels) >= max(MIN_EVIDENCE_ROW_COUNT, len(labels) / 2) and np.ptp(present_labels) > 0
    return bool(has_evidence) and is_one_to_one(values[~is_missing], present_labels)


def find_group_column(table: Table, names: list[str], labels: np.ndarray, file_ids: np.ndarray) -> str | None:
    """Returns the first id column among `names` whose values repeat. The id of a person takes precedence.

    Args:
        table: N rows.
        names: The columns that may hold the groups.
        labels: (N,) class indices. A column such as `class_id` repeats too, but it is not a group.
        file_ids: (N,) indices of the rows' files, each of which may number its own rows from 1 in a plain `id`.
    """
    for name in sorted(names, key=lambda name: not _PERSON_PATTERN.search(simplify_name(name))):
        words = split_words(name)
        is_row_number = name.startswith(UNNAMED_PREFIX) or _ROW_NUMBER_PATTERN.fullmatch(words)
        if is_row_number or pa.types.is_nested(table.columns[name].type) or not is_identifier(table, name):
            continue
        column = _parse_ids(table, name)
        is_missing = column.is_missing
        ids = column.value_ids[~is_missing].astype(np.int64)
        keys = ids + len(column.values) * file_ids[~is_missing] if words == "id" else ids
        has_groups = len(np.unique(ids)) >= _MIN_GROUP_COUNT and len(np.unique(keys)) < len(keys)
        if has_groups and not is_one_to_one(ids, labels[~is_missing]):
            return name
    return None


def read_groups(table: Table, name: str) -> np.ndarray:
    """Returns (N,) group ids for a column. A row with a missing value is a group of its own."""
    column = _parse_ids(table, name)
    return np.where(column.is_missing, len(column.values) + np.arange(table.row_count), column.value_ids)


def _parse_ids(table: Table, name: str) -> Categories:
    return parse_categories(table.columns[name], table.describe_column(name), merge_floats=True)
