"""Reads the files that a user passes for prediction, in any form that a run can be trained on."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxls import files
from jaxls.data.image_files import iterate_images
from jaxls.data.images import suppress_warnings
from jaxls.data.sources.archives import extract_archive, is_archive
from jaxls.data.sources.array_keys import find_input_key
from jaxls.data.sources.arrays import open_npz
from jaxls.data.sources.table_files import find_table_split, get_table_format, list_tables, select_shards
from jaxls.data.tabular.schema import TableSchema
from jaxls.errors import InputError
from jaxls.storage.schema import RunDescription

if TYPE_CHECKING:
    from jaxls.data.tabular.table import Table

_ARRAY_SUFFIXES = (".npy", ".npz")


class NamedInputs(NamedTuple):
    """Holds N inputs in a form that `Predictor` takes."""

    inputs: Any
    names: list[str]  # files, the values of an id column, or row indices
    name_header: str  # the title of `names` in a table


@contextlib.contextmanager
def open_inputs(path: Path, description: RunDescription, file_column: str | None = None) -> Iterator[NamedInputs]:
    """Opens the inputs at `path` for the run of `description`. `file_column` is a value of `--file_column`."""
    takes_images = len(description.stored_shape) > 1
    if not path.exists():
        raise InputError(f"no such {'image or directory' if takes_images else 'file'}: {path}")
    if path.is_file() and path.suffix.lower() in _ARRAY_SUFFIXES:
        array = _read_array(path)
        yield NamedInputs(array, list(map(str, range(len(array)))), "row")
    elif description.table_encoding is not None:
        yield _name_rows(_read_rows(path, description))
    elif not takes_images:
        raise InputError(f"the run was trained on arrays of vectors, but {path} is not an .npy or .npz file")
    elif path.is_file() and get_table_format(path):
        yield _read_image_table(path, file_column, description.settings.get("file_column"))
    elif is_archive(path):
        with tempfile.TemporaryDirectory(prefix="jaxls-") as directory:
            extract_archive(path, Path(directory))
            image_paths = _list_images(Path(directory), path)
            try:
                yield NamedInputs(
                    image_paths, [str(path / each.relative_to(directory)) for each in image_paths], "image"
                )
            except InputError as error:
                raise InputError(str(error).replace(directory, str(path))) from error
    else:
        image_paths = _list_images(path, path) if path.is_dir() else [path]
        yield NamedInputs(image_paths, list(map(str, image_paths)), "image")


def _list_images(directory: Path, source: Path) -> list[Path]:
    with suppress_warnings():
        if image_paths := list(iterate_images(directory)):
            return image_paths
    raise InputError(f"{source} contains no images")


def _read_array(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return np.atleast_1d(files.read_arrays(files.resolve_path(path)))
    with open_npz(path) as arrays:
        return np.atleast_1d(arrays[find_input_key(arrays, str(path))])


def _read_rows(path: Path, description: RunDescription) -> Table:
    """Returns the table in a file, or in a directory of its shards or partitions."""
    from jaxls.data.tabular.reading import read_table  # pyarrow is slow to import
    from jaxls.data.tabular.table import concatenate_tables

    root, paths = (path, list_tables(path)) if path.is_dir() else (path.parent, [path])
    if not paths or not get_table_format(paths[0]):
        raise InputError(f"the run was trained on a table, but {path} is not a .csv, .xlsx or .parquet file")
    schema, version = TableSchema.from_json(description.table_encoding or {}), description.rules.table_version
    shards = select_shards(paths, root, "test")
    return concatenate_tables([read_table(each, root=root, schema=schema, version=version) for each in shards])


def _name_rows(table: Table) -> NamedInputs:
    from jaxls.data.tabular.identifiers import find_name_column

    if name := find_name_column(table):
        return NamedInputs(table, table.get_cells(name), name)
    return NamedInputs(table, list(map(str, range(table.row_count))), "row")


def _read_image_table(path: Path, file_column: str | None, trained_column: str | None) -> NamedInputs:
    from jaxls.data.sources.image_search import ImageSearch, find_file_column  # pyarrow is slow to import
    from jaxls.data.sources.parquet_images import ImageColumn
    from jaxls.data.tabular.reading import read_table

    rows, preview, search = _name_rows(read_table(path)), read_table(path, preview=True), ImageSearch(path.parent)
    table = rows.inputs
    if not table.row_count:
        raise InputError(f"{path} has no rows")
    column = find_file_column(
        preview, file_column or preview.find_column(trained_column or ""), search, expects_images=True
    )
    if column is None:
        raise InputError(f"the run was trained on images, but no column of {path} names images under {path.parent}")
    cells = table.get_cells(column)
    if column not in table.image_columns:
        return NamedInputs(search.find_files(cells, path, find_table_split(path, path.parent) or "test"), cells, column)
    images = ImageColumn(path, column, table.row_count)
    return NamedInputs(images, cells, column) if all(cells) else rows._replace(inputs=images)
