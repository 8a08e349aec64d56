"""Labels image files from tables that list them: a whole dataset, or one split that has no class directories."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxls.data.sources.image_search import ImageSearch, find_directory_split, find_file_column
from jaxls.data.sources.layout import SPLITS, LabeledFile, Layout
from jaxls.data.sources.source import LoadOptions
from jaxls.data.sources.table_files import find_table_split, group_tables, is_secondary_table, select_shards
from jaxls.data.tabular.columns import may_hold_image_labels
from jaxls.data.tabular.labeled_table import LabeledTable, read_labeled_table
from jaxls.data.tabular.reading import read_table
from jaxls.data.tabular.table import Table
from jaxls.errors import InputError, abbreviate_names, summarize_items


def find_listed_layout(root: Path, table_paths: Sequence[Path], options: LoadOptions) -> Layout | None:
    """Returns the images under `root` that `table_paths` list, or `None` if no table lists training images."""
    search = ImageSearch(root)
    lists = _select_lists(table_paths, options, search)
    if not any(find_table_split(path, root) in ("train", None) for path in lists):
        return None
    paths_by_split = group_tables(lists, root)
    file_column = lists[paths_by_split["train"][0]][1]
    layout = read_listed_layout(read_labeled_table(paths_by_split, options, file_column), file_column, search)
    prefix = os.path.join(root, "")
    listed_names = {str(file.path).removeprefix(prefix) for files in layout.files.values() for file in files}
    counts = Counter(os.path.dirname(name) or "." for name in search.file_names if name not in listed_names)
    summary = abbreviate_names([f"{count:,} in {directory}" for directory, count in counts.items()], 200)
    return layout._replace(notes=(*layout.notes, f"Ignored unlabeled images: {summary}")) if counts else layout


def read_listed_layout(labeled: LabeledTable, file_column: str, search: ImageSearch) -> Layout:
    """Returns the images in `file_column` of `labeled`. Without splits in the tables, their directories decide."""
    cells, has_splits = np.array(labeled.table.get_cells(file_column), object), len(labeled.split_sizes) > 1
    splits = np.repeat(list(labeled.split_sizes), list(labeled.split_sizes.values()))
    files: dict[str, list[LabeledFile]] = {}
    rows_by_path: dict[Path, int] = {}
    for split in labeled.split_sizes:
        labels_by_path: dict[Path, str] = {}
        for path_id in np.unique(labeled.path_ids[splits == split]):
            table_path, rows = labeled.paths[path_id], (splits == split) & (labeled.path_ids == path_id)
            paths = search.find_files(cells[rows].tolist(), table_path, split)
            rows_by_path |= zip(paths, np.flatnonzero(rows).tolist(), strict=True)
            pairs = zip(paths, labeled.label_names[rows].tolist(), strict=True)
            if conflicts := [str(path) for path, label in pairs if labels_by_path.setdefault(path, label) != label]:
                raise InputError(f"{table_path} gives several labels to one image: {summarize_items(conflicts)}")
        files[split] = [LabeledFile(path, label) for path, label in labels_by_path.items()]
    notes = (f"Images are listed in column {file_column} of {labeled.table.name}", *labeled.notes)
    files = files if has_splits else _split_by_directory(files["train"], search.root)
    file_rows = [rows_by_path[file.path] for split_files in files.values() for file in split_files]
    return Layout(files, notes, None if labeled.groups is None else labeled.groups[file_rows])


def read_annotations(
    directory: Path, split: str, table_paths: Sequence[Path], class_names: Collection[str], options: LoadOptions
) -> list[LabeledFile] | None:
    """Returns the images of a held-out `directory` with the labels in `table_paths`, or `None` if those have none."""
    search = ImageSearch(directory)
    lists = _select_lists(table_paths, options, search)
    paths = [
        path
        for path, (table, file_column) in lists.items()
        if table.find_column(options.label_column or "")
        or any(may_hold_image_labels(table, name, class_names) for name in table.columns if name != file_column)
    ]
    if not paths:
        return None
    paths = select_shards(paths, directory.parent, split)
    file_column = lists[paths[0]][1]
    labeled = read_labeled_table({"train": paths}, options, file_column, class_names=class_names)
    names = {name.lstrip("0"): name for name in class_names}  # a spreadsheet saves the class 05 as 5
    label_names = [
        name if name in class_names else names.get(name.lstrip("0"), name) for name in labeled.label_names.tolist()
    ]
    layout = read_listed_layout(labeled._replace(label_names=np.array(label_names)), file_column, search)
    return [file for files in layout.files.values() for file in files]


def describe_unread_lists(paths: Sequence[Path]) -> tuple[str, ...]:
    """Returns a note for each of the tables at `paths` that lists image files, although directories give the labels."""
    notes = []
    for path in paths:
        with contextlib.suppress(InputError):
            if find_file_column(read_table(path, preview=True), None, None):
                notes.append(f"Labels are the directories' names; to use those in {path}, set --dataset to that file")
    return tuple(notes)


def _select_lists(paths: Sequence[Path], options: LoadOptions, search: ImageSearch) -> Mapping[Path, tuple[Table, str]]:
    """Returns the first rows and the file column of each table that lists images and more, and is not a prediction."""
    lists, file_column = {}, options.file_column
    for path in paths:
        with contextlib.suppress(*([InputError] if is_secondary_table(path) else [])):
            table = read_table(path, preview=True, version=options.decoding.rules.table_version)
            if (
                len(table.columns) < 2
                or "probability" in table.columns
                or (file_column and not table.find_column(file_column))
            ):
                continue
            if column := find_file_column(table, file_column, search, expects_images=True):
                lists[path] = (table, column)
    return lists


def _split_by_directory(files: list[LabeledFile], root: Path) -> dict[str, list[LabeledFile]]:
    """Returns `files` by the split of their directories, or as one split unless all have one and some are "train"."""
    prefix = os.path.join(root, "")
    splits = [find_directory_split(str(file.path).removeprefix(prefix)) for file in files]
    if None in splits or "train" not in splits:
        return {"train": files}
    return {
        split: [file for file, file_split in zip(files, splits, strict=True) if file_split == split]
        for split in SPLITS
        if split in splits
    }
