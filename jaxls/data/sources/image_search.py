"""Finds the column of a table that names image files, and the files that it names."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxls.data.file_index import FileIndex
from jaxls.data.image_files import has_image_suffix, iterate_images
from jaxls.data.images import suppress_warnings
from jaxls.data.sources.layout import is_annotations_name, parse_split_name
from jaxls.data.tabular.columns import find_split_column, is_id_name, split_words
from jaxls.data.tabular.table import UNNAMED_PREFIX, Table
from jaxls.errors import InputError, abbreviate_names, summarize_items

_FILE_NAME_PATTERN = re.compile("(image|img|photo|picture|file)s? ?(file)? ?(id|name|path)?|fname|path")
_MIN_DISTINCT_FRACTION = 0.9


class ImageSearch:
    """Looks for images under `root`. The directory is listed once, and only if a name is not a path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._get_index = functools.cache(self._build_index)

    @functools.cached_property
    def file_names(self) -> list[str]:
        """The paths of all images, relative to `root`."""
        prefix = os.path.join(self.root, "")
        with suppress_warnings():
            return [str(path).removeprefix(prefix) for path in iterate_images(self.root)]

    def count_matches(self, cells: Sequence[str]) -> int:
        """Returns how many of `cells` name at least one image."""
        return sum(bool(self._find(cell, None)) for cell in cells)

    def find_files(self, cells: Sequence[str], table_path: Path, split: str | None) -> list[Path]:
        """Returns the image that each of the `cells` of a table names, or raises `InputError`.

        A name that occurs in the directories of several splits is taken from that of `split`.
        """
        matches = self._find_paths(cells, table_path.parent)
        if matches is None:
            # The narrower scope comes first, and so wins a tie.
            matches_by_scope = [[self._find(cell, split or "train") for cell in cells]]
            if any(len(names) != 1 for names in matches_by_scope[0]):
                matches_by_scope.append([self._find(cell, None) for cell in cells])
            best = max(
                matches_by_scope, key=lambda rows: (sum(len(names) == 1 for names in rows), sum(map(bool, rows)))
            )
            matches = [[os.path.join(self.root, name) for name in names] for names in best]
        problems = [
            f"{cell or 'an empty cell'} (matches {' and '.join(paths[:2]) or 'no image'})"
            for cell, paths in zip(cells, matches, strict=True)
            if len(paths) != 1
        ]
        if problems and not any(matches):
            raise InputError(
                f"{table_path} lists images such as {cells[0]!r}, but none of them is under {self.root}; "
                "put them there, or remove that column to train on the others"
            )
        if problems:
            raise InputError(
                f"{len(problems):,} rows of {table_path} do not name exactly one image: {summarize_items(problems)}"
            )
        return [Path(paths[0]) for paths in matches]

    def _find_paths(self, cells: Sequence[str], table_directory: Path) -> list[list[str]] | None:
        """Returns the matches if most `cells` are absolute paths, or paths from the table or from a parent of it."""
        sample = cells[:: 1 + len(cells) // 100]
        for base in (table_directory, self.root, table_directory.absolute().parent):
            if 2 * sum(os.path.isfile(_join_path(base, cell)) for cell in sample) > len(sample):
                paths = (_join_path(base, cell) for cell in cells)
                return [[path] if os.path.isfile(path) else [] for path in paths]
        return None

    def _find(self, cell: str, split: str | None) -> list[str]:
        names, index, names_by_number = self._get_index(split)
        stem = cell.rpartition(".")[0] if has_image_suffix(cell) else cell  # the extension may have changed
        matches = [names[row] for row in index.find(cell) or index.find(stem)]
        # A spreadsheet saves the id 000123 as 123.
        matches = matches or names_by_number.get(cell.removesuffix(".0").lstrip("0") or cell[:1], [])
        if len(matches) > 1:
            return [name for name in matches if not any(map(is_annotations_name, Path(name).parent.parts))] or matches
        return matches

    def _build_index(self, split: str | None) -> tuple[list[str], FileIndex, dict[str, list[str]]]:
        names = [name for name in self.file_names if split is None or find_directory_split(name) == split]
        names_by_number: dict[str, list[str]] = {}
        for name in names:
            if (stem := name.rpartition(os.sep)[2].partition(".")[0]).isdecimal():
                names_by_number.setdefault(stem.lstrip("0") or "0", []).append(name)
        return names, FileIndex(names), names_by_number


def find_directory_split(file_name: str) -> str | None:
    """Returns the split that the outermost directory of a relative path denotes, if any does."""
    return _parse_directory(file_name.rpartition(os.sep)[0])


def find_file_column(
    table: Table, file_column: str | None, search: ImageSearch | None, *, expects_images: bool = False
) -> str | None:
    """Returns the column of images or of image files, or `None` for a table of features.

    Args:
        table: The first rows.
        file_column: A value of `--file_column`.
        search: Where names without an extension are looked up, or `None` to look up none.
        expects_images: Looks up every column, and not only one whose name suggests files.
    """
    if file_column:
        return table.require_column(file_column, "--file_column")
    cells_by_name = {
        name: list(filter(None, table.get_cells(name)))
        for name, column in table.columns.items()
        if not column.type.num_fields and name not in table.image_columns
    }
    candidates = [name for name in table.image_columns if not is_id_name(name)] or [
        name
        for name, cells in cells_by_name.items()
        if 2 * sum(has_image_suffix(cell) and "://" not in cell for cell in cells) > len(cells)
    ]
    if not candidates and search is not None:
        names = [name for name in cells_by_name if not name.startswith(UNNAMED_PREFIX)]
        has_no_features = len(names) - (find_split_column(table) is not None) <= 2
        for name in names:
            cells = cells_by_name[name]
            may_name_files = _is_file_name(name) or (has_no_features and (is_id_name(name) or not table.has_header))
            is_distinct = len(set(cells)) > _MIN_DISTINCT_FRACTION * len(cells)
            if (expects_images or may_name_files) and is_distinct and 2 * search.count_matches(cells) > len(cells):
                candidates.append(name)
    candidates = [name for name in candidates if not is_annotations_name(name)] or candidates
    if len(candidates) > 1:
        candidates = list(filter(_is_file_name, candidates)) or candidates
    if len(candidates) > 1:
        listed_names = abbreviate_names(candidates)
        raise InputError(f"the file column of {table.name} is not evident; set --file_column to one of {listed_names}")
    return candidates[0] if candidates else None


def _is_file_name(name: str) -> bool:
    return bool(_FILE_NAME_PATTERN.fullmatch(split_words(name)))


def _join_path(base: Path, cell: str) -> str:
    return os.path.normpath(os.path.join(base, cell.replace("\\", "/")))


@functools.lru_cache(maxsize=4096)
def _parse_directory(directory: str) -> str | None:
    return next(filter(None, map(parse_split_name, directory.split(os.sep))), None)
