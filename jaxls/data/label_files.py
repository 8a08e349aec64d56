"""Reads the file of `--train_labels`: labels in the order of the examples, or labels by file name."""

import io
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from jaxls import files
from jaxls.data.classes import convert_to_class_indices, convert_to_class_names, normalize_class_name
from jaxls.data.file_index import FileIndex
from jaxls.errors import InputError, summarize_items
from jaxls.tables import parse_table

_LABEL_HEADERS = ("label", "labels", "class", "category", "target")
_FILE_HEADER_PATTERN = re.compile("file|image|img|path|example|^id$|^name$")
# torch.save writes a zip archive whose first member is data.pkl, and before PyTorch 1.6 wrote a pickle.
_PICKLE_PATTERN = re.compile(rb"PK\x03\x04.{26,300}?/data\.pkl|\x80[\x02-\x05]", re.DOTALL)


def read_labels(path: str, count: int, class_names: Sequence[str]) -> np.ndarray:
    """Returns (count,) class indices.

    Args:
        path: A .npy file, or a text file with a class name or index on each line.
        count: The number of training examples.
        class_names: The class names, in index order.
    """
    content = _read_file(path)
    if isinstance(content, list):
        if wide_row := next((row for row in content if len(row) > 1), None):
            raise InputError(f"{path} must have one label on each line, not {','.join(wide_row)[:60]!r}")
        cells = [row[0] for row in content]
        header = cells[: max(0, len(cells) - count)]
        is_header = not any(_is_label(cell, class_names) for cell in header)
        content = _parse_cells(cells[len(header) :] if is_header else cells, class_names)
    names = convert_to_class_names(content, path)
    if len(names) != count:
        raise InputError(f"{path} has {len(names):,} labels for {count:,} training examples")
    return _convert_to_indices(names, class_names, path)


def read_labels_by_file(
    path: str, file_names: Sequence[str], train_count: int, class_names: Sequence[str]
) -> dict[int, int]:
    """Returns a class index for each file that a table lists, by the file's index in `file_names`.

    Args:
        path: A table with a file column and a label column. A file is identified by any unique suffix of its path,
            with or without its extension.
        file_names: Paths relative to the dataset.
        train_count: The number of leading files that form the training split. Matches among them take precedence.
        class_names: The class names, in index order.
    """
    rows, file_index = _read_file(path), FileIndex(file_names)
    if not isinstance(rows, list) or max(map(len, rows), default=0) < 2:
        example = f"{file_names[0]},{class_names[0]}"
        raise InputError(f"{path} must name each label's file, as in {example!r}, since files are unordered")
    rows = rows[next(index for index, row in enumerate(rows) if len(row) > 1) :]  # skips any title
    header = [cell.lower() for cell in rows.pop(0)] if _is_header(rows, file_index, class_names) else []
    column_count = max(map(len, [header, *rows]))
    columns = list(zip(*(row + [""] * (column_count - len(row)) for row in rows), strict=True))
    if not rows:
        raise InputError(f"{path} has no rows below its header")
    file_column, label_column = _select_columns(header, columns, file_index, path)
    if "" in columns[label_column]:
        raise InputError(f"{path} has a row without a label")
    names = convert_to_class_names(_parse_cells(columns[label_column], class_names), path)
    # A table may list too few files to distinguish class indices from numeric class names.
    labels = _convert_to_indices(names, class_names, path, allow_indices=not any(map(str.isdecimal, class_names)))

    labels_by_file: dict[int, int] = {}
    problems = []
    for cell, label in zip(columns[file_column], labels.tolist(), strict=True):
        matches = file_index.find(cell)
        matches = [index for index in matches if index < train_count] or matches
        if len(matches) != 1:
            matched_names = " and ".join(file_names[index] for index in matches[:2])
            problems.append(f"{cell} (matches {matched_names or 'no image'})")
        elif labels_by_file.setdefault(matches[0], label) != label:
            problems.append(f"{cell} (has two labels)")
    if problems:
        raise InputError(
            f"{len(problems):,} rows of {path} do not label exactly one image: {summarize_items(problems)}"
        )
    return labels_by_file


def _is_header(rows: list[list[str]], file_index: FileIndex, class_names: Sequence[str]) -> bool:
    """Returns whether the first row is a header of names, or of the column numbers that pandas writes."""
    cells = list(filter(None, rows[0]))
    if cells == list(map(str, range(len(cells)))):
        return not all(map(str.isdecimal, rows[-1]))
    return not any(
        _is_label(cell, class_names) or file_index.find(cell) or PurePosixPath(cell).suffix for cell in cells
    )


def _select_columns(
    header: list[str], columns: list[tuple[str, ...]], file_index: FileIndex, path: str
) -> tuple[int, int]:
    """Returns the indices of the file column and the label column. The header takes precedence over the content."""
    indices = [index for index in range(len(columns)) if header[index : index + 1] != [""]]  # without pandas's index
    label_columns = [index for index, title in enumerate(header) if title in _LABEL_HEADERS]
    file_columns = [index for index in indices if index not in label_columns]
    file_columns = [
        index for index in file_columns if _FILE_HEADER_PATTERN.search("".join(header[index : index + 1]))
    ] or file_columns

    def count_matches(index: int) -> tuple[int, int]:
        """Counts file name matches ahead of matches of a plain number, which may be an index or a label."""
        cells = [cell for cell in set(columns[index]) if file_index.find(cell)]
        return sum(not cell.isdecimal() for cell in cells), len(cells)

    match_counts = {index: count_matches(index) for index in file_columns}
    file_columns = [index for index, count in match_counts.items() if count == max(match_counts.values())]
    if len(file_columns) != 1:
        raise InputError(f"the file column of {path} is ambiguous; name the columns 'file' and 'label' in a header")
    label_columns = label_columns or [index for index in indices if index not in file_columns]
    if len(label_columns) != 1:
        raise InputError(f"{path} has {len(columns)} columns, so exactly one must have the header 'label'")
    return file_columns[0], label_columns[0]


def _read_file(path: str) -> np.ndarray | list[list[str]]:
    try:
        content = files.resolve_path(path).read_bytes()
        if not _PICKLE_PATTERN.match(content):
            is_array = content.startswith(np.lib.format.MAGIC_PREFIX)
            return np.load(io.BytesIO(content)) if is_array else parse_table(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as .npy or as Unicode text: {error}") from error
    raise InputError(
        f"{path} is a PyTorch or pickle file, which is unsafe to load; save one array of labels with np.save, "
        f"as for CIFAR-10N: np.save('worst.npy', torch.load({path!r}, weights_only=False)['worse_label'])"
    )


def _is_label(cell: str, class_names: Sequence[str]) -> bool:
    return normalize_class_name(cell) in class_names or cell.lstrip("-")[:1].isdecimal()


def _parse_cells(cells: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    try:
        return np.array(cells, str if set(cells) <= set(class_names) else np.float64)
    except ValueError:
        return np.array(cells)


def _convert_to_indices(
    names: np.ndarray, class_names: Sequence[str], path: str, allow_indices: bool = True
) -> np.ndarray:
    values = set(names.tolist())
    unpadded_names = [
        class_name.lstrip("0") or "0" for class_name in class_names
    ]  # a spreadsheet saves the class 05 as 5
    if (
        not values <= set(class_names)
        and values <= set(unpadded_names)
        and len(set(unpadded_names)) == len(class_names)
    ):
        return convert_to_class_indices(names, unpadded_names, path)
    if values <= set(class_names) or not allow_indices or not all(value.isdecimal() for value in values):
        return convert_to_class_indices(names, class_names, path)
    numbers = names.astype(np.float64)
    first_index = int(numbers.min() > 0)
    if first_index and numbers.max() < len(class_names):
        raise InputError(f"{path} has neither 0 nor {len(class_names)}, so it may be 0- or 1-based; use class names")
    if numbers.max() - first_index >= len(class_names):
        raise InputError(f"{path} has the label {numbers.max():.0f}, but there are {len(class_names)} classes")
    return (numbers - first_index).astype(np.int32)
