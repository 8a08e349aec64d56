"""Parses columns of dates, with or without a time of day, into numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxls.data.tabular.numbers import MISSING_NUMBER_CELLS
from jaxls.errors import InputError

DATE_SIZE = 4  # days since 1970, day of the year, day of the week, hour of the day
ISO_FORMAT = "%Y-%m-%d"
# Separators are replaced by hyphens first.
_FORMATS = (ISO_FORMAT, "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y")
_CELL_PATTERN = (
    r"^(?P<date>(?:\d{4}|\d\d?|[A-Za-z]{3,9})[-/. ](?:\d\d?|[A-Za-z]{3,9})(?:[-/. ]|, )(?:\d{4}|\d\d?))"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::\d\d(?:[.,]\d+)?)? ?(?P<period>[AaPp][Mm])?"
    r" ?(?:Z|UTC|[-+]\d\d:?(?:\d\d)?)?)?$"
)
_MISSING_ARRAY = pa.array(sorted(MISSING_NUMBER_CELLS | {"NaT", "0000-00-00", "0000-00-00 00:00:00"}))
_SAMPLE_ROW_COUNT = 1000
_MIN_DATE_FRACTION = 0.95
_MIN_DAY = np.datetime64("1000-01-01").astype(int)  # %Y also matches a year of two digits


def find_date_formats(column: pa.Array) -> list[str]:
    """Returns the formats that fit the most strings in `column`, if those are nearly all. 01/02/2024 fits two."""
    cells = column.filter(pc.invert(pc.is_in(column, _MISSING_ARRAY)))
    sample = cells[:_SAMPLE_ROW_COUNT]
    if pc.match_substring_regex(sample, _CELL_PATTERN).true_count <= len(sample) / 2:
        return []
    dates = pc.extract_regex(cells.unique(), _CELL_PATTERN).field("date")
    fractions = {each: np.isfinite(_parse_days(dates, each)).mean() for each in _FORMATS}
    best_fraction = max(_MIN_DATE_FRACTION, *fractions.values())
    return [each for each, fraction in fractions.items() if fraction == best_fraction]


def parse_dates(column: pa.Array, description: str, date_format: str) -> np.ndarray:
    """Returns (N, `DATE_SIZE`) float64 for N strings in `date_format` or in ISO 8601. Time zones are ignored."""
    encoded = column.dictionary_encode()
    cells = encoded.dictionary
    parts = pc.extract_regex(cells, _CELL_PATTERN)
    days = _parse_days(parts.field("date"), date_format)
    days = np.where(np.isnan(days), _parse_days(parts.field("date"), ISO_FORMAT), days)
    if (is_invalid := np.isnan(days) & ~pc.is_in(cells, _MISSING_ARRAY).to_numpy(False)).any():
        cell = cells[is_invalid.argmax()].as_py()
        raise InputError(
            f"{description} holds dates as {date_format}, but also {cell[:60]!r}; correct or empty such cells"
        )
    hours, minutes = (
        pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()).to_numpy(False) for name in ("hour", "minute")
    )
    period = pc.utf8_lower(parts.field("period")).to_numpy(False)
    hours = np.where(period == "", hours, hours % 12 + 12 * (period == "pm")) + minutes / 60
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    day_of_year = (dates - dates.astype("datetime64[Y]")).astype(np.int64)
    values = np.column_stack([days + hours / 24, day_of_year, (days + 3) % 7, hours])
    return np.where(np.isnan(days)[:, None], np.nan, values)[encoded.indices.to_numpy()]


def _parse_days(dates: pa.Array, date_format: str) -> np.ndarray:
    """Returns (N,) days since 1970, with NaN where `date_format` does not fit."""
    times = pc.strptime(pc.replace_substring_regex(dates, "[-/., ]+", "-"), date_format, "s", error_is_null=True)
    days = times.cast(pa.int64()).to_numpy(False) // 86_400
    return np.where(days >= _MIN_DAY, days, np.nan)
