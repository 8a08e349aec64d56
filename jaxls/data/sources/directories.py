"""Reads a directory of class directories, of images that tables label, or of tables alone.

The modules that read tables are imported only if there is one, because pyarrow is slow to import.
"""

import functools
import itertools
from collections.abc import Collection
from pathlib import Path

from jaxls.data import legacy
from jaxls.data.dataset import Dataset, InputKind
from jaxls.data.image_files import iterate_images, list_image_directories
from jaxls.data.images import suppress_warnings
from jaxls.data.sources.labeled_files import load_labeled_files
from jaxls.data.sources.layout import LabeledFile, Layout, find_layout
from jaxls.data.sources.source import DataSource, LoadOptions
from jaxls.data.sources.table_files import find_table_split, get_table_format, is_plain_text, list_tables
from jaxls.errors import InputError

MIN_IMAGE_COUNT = 10  # fewer images beside a table are taken for illustrations


def load_directory(root: Path, options: LoadOptions) -> Dataset:
    """Returns the dataset in the directory `root`."""
    if not options.decoding.legacy and (table_paths := _list_dataset_tables(root)):
        from jaxls.data.sources.tables import load_tables

        return load_tables(root, table_paths, options)
    with suppress_warnings():
        layout = legacy.find_layout(root) if options.decoding.legacy else _find_image_layout(root, options)
    return load_labeled_files(root, layout, options.decoding)


def _list_dataset_tables(root: Path) -> list[Path]:
    """Returns the tables in a directory that is not one of image files."""
    with suppress_warnings():
        if any(itertools.islice(iterate_images(root), MIN_IMAGE_COUNT - 1, None)) or list_image_directories(root)[1:]:
            return []
    return [path for path in list_tables(root) if not is_plain_text(path)]


def _find_image_layout(root: Path, options: LoadOptions) -> Layout:
    """Class directories take precedence over tables, unless a flag names a column."""
    if (options.label_column or options.file_column) and (layout := _find_listed_layout(root, options)):
        return layout
    try:
        layout = find_layout(root, functools.partial(_read_annotations, options))
    except InputError:
        if layout := _find_listed_layout(root, options):
            return layout
        raise
    if len({file.class_name for file in layout.files["train"]}) < 2:
        return _find_listed_layout(root, options) or layout
    if len(layout.files) == 1 and (paths := [path for path in list_tables(root, 0) if not is_plain_text(path)]):
        from jaxls.data.sources.image_lists import describe_unread_lists

        return layout._replace(notes=layout.notes + describe_unread_lists(paths))
    return layout


def _find_listed_layout(root: Path, options: LoadOptions) -> Layout | None:
    if not (paths := list_tables(root)):
        return None
    from jaxls.data.sources.image_lists import find_listed_layout

    return find_listed_layout(root, paths, options)


def _read_annotations(
    options: LoadOptions, directory: Path, split: str, class_names: Collection[str]
) -> list[LabeledFile] | None:
    parent = directory.parent
    paths = list_tables(directory, 1) or [
        path for path in list_tables(parent, 0) if find_table_split(path, parent) == split
    ]
    if not paths:
        return None
    from jaxls.data.sources.image_lists import read_annotations

    return read_annotations(directory, split, paths, class_names, options)


def _locate_tables(name: str) -> tuple[Path, list[Path]]:
    path = Path(name).expanduser()
    return (path, _list_dataset_tables(path)) if path.is_dir() else (path.parent, [path])


def _load_table(name: str, options: LoadOptions) -> Dataset:
    from jaxls.data.sources.tables import load_tables

    return load_tables(*_locate_tables(name), options)


def _find_input_kind(name: str, file_column: str | None) -> InputKind:
    root, paths = _locate_tables(name)
    if not paths:
        return "image"
    from jaxls.data.sources.tables import find_input_kind

    return find_input_kind(root, paths, file_column)


SOURCE = DataSource(
    lambda name: Path(name).expanduser().is_dir(),
    lambda name, options: load_directory(Path(name).expanduser(), options),
    is_path=True,
    reads_tables=True,
    find_input_kind=_find_input_kind,
)
TABLE_SOURCE = DataSource(
    lambda name: get_table_format(Path(name)) is not None and Path(name).expanduser().is_file(),
    _load_table,
    is_path=True,
    reads_tables=True,
    find_input_kind=_find_input_kind,
)
