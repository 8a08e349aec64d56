"""Reads tables of features, of image files or of encoded images."""

import contextlib
import re
from pathlib import Path

from jaxls.data.dataset import Dataset, InputKind
from jaxls.data.sources.image_lists import read_listed_layout
from jaxls.data.sources.image_search import ImageSearch, find_file_column
from jaxls.data.sources.labeled_files import load_labeled_files
from jaxls.data.sources.parquet_images import load_parquet_images
from jaxls.data.sources.source import LoadOptions
from jaxls.data.sources.table_files import get_table_format, group_tables
from jaxls.data.tabular.features import build_table_dataset
from jaxls.data.tabular.labeled_table import read_labeled_table
from jaxls.data.tabular.reading import read_table
from jaxls.errors import InputError, abbreviate_names


def load_tables(root: Path, paths: list[Path], options: LoadOptions) -> Dataset:
    """Returns the dataset in the tables at `paths`. `root` contains them, and any image files that they list."""
    rules = options.decoding.rules
    if rules.table_version == 1:  # it reads no spreadsheets
        paths = [path for path in paths if get_table_format(path) != "spreadsheet"] or paths
    paths_by_split, search = group_tables(paths, root), ImageSearch(root)
    train_path = paths_by_split["train"][0]
    preview = read_table(train_path, preview=True, version=rules.table_version)
    file_column = find_file_column(preview, options.file_column, search)
    used_paths = {path for split_paths in paths_by_split.values() for path in split_paths}
    unused_paths, test_columns = [path for path in paths if path not in used_paths], {}
    test_path = train_path.with_name(re.sub("[Tt]rain", lambda match: match[0][0] + "est", train_path.name))
    if test_path not in paths and test_path.is_file():
        unused_paths.append(test_path)
        with contextlib.suppress(InputError):  # it only helps to find the label column
            test_columns = read_table(test_path, preview=True).columns
    labeled = read_labeled_table(paths_by_split, options, file_column, root=root, test_columns=test_columns)
    if unused_paths:
        note = f"Ignored tables: {abbreviate_names(list(map(str, unused_paths)), 200)}"
        hint = "; set --dataset to the directory to read its splits" if len(paths) == 1 else ""
        labeled = labeled._replace(notes=(*labeled.notes, note + hint))
    if file_column is None:
        return build_table_dataset(labeled, options.column_flags, rules)
    options.column_flags.refuse_feature_flags(f"{train_path} holds images")
    if file_column in preview.image_columns:
        return load_parquet_images(labeled, file_column, options.decoding)
    return load_labeled_files(root, read_listed_layout(labeled, file_column, search), options.decoding)


def find_input_kind(root: Path, paths: list[Path], file_column: str | None) -> InputKind:
    """Returns the kind of input that `load_tables` gives, from the first rows of the training table."""
    preview = read_table(group_tables(paths, root)["train"][0], preview=True)
    return "image" if find_file_column(preview, file_column, ImageSearch(root)) else "vector"
