"""Finds the table files of a dataset, and assigns them to splits by name. It does not import pyarrow."""

import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from jaxls.data.image_files import is_visible
from jaxls.data.sources.layout import SPLITS, parse_split_name
from jaxls.errors import InputError, abbreviate_names

_TEXT_SUFFIXES = (".txt", ".data")  # which may as well hold prose
_FORMATS = (
    {".parquet": "parquet", ".pq": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}
    | dict.fromkeys((".csv", ".tsv", ".tab", *_TEXT_SUFFIXES), "delimited")
    | dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "spreadsheet")
)
_COMPRESSION_PATTERN = re.compile(r"\.(gz|bz2|zst)$")
_IGNORED_NAME_PATTERN = re.compile(
    "submission|predictions|(?<![a-z])preds?(?![a-z])|readme|licen[cs]e|^~", re.IGNORECASE
)
_SHARD_NUMBER_PATTERN = re.compile(r"\d+-of-\d+.*|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d+")
_PARTITION_PATTERN = re.compile("([^=]+)=(.*)")  # a directory of a partitioned table, as Hive names it
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT_VALUE_PATTERN = re.compile(
    "(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?|holdout)([ _-]?(set|data))?", re.IGNORECASE
)
_NON_DATA_MARKERS = {"run.json", "comparison.json", "pyvenv.cfg"}
_MAX_DEPTH = 4
_MAX_TEXT_FILE_COUNT = 20  # in one directory; more are annotations of single images


def get_table_format(path: Path) -> str | None:
    """Returns "delimited", "spreadsheet", "parquet" or "jsonl" by the extension, or `None` if it is not a table's."""
    return _FORMATS.get(_get_suffix(path.name))


def is_plain_text(path: Path) -> bool:
    """Returns whether the extension leaves open that the file is a table."""
    return _get_suffix(path.name) in _TEXT_SUFFIXES


def is_secondary_table(path: Path) -> bool:
    """Returns whether the file is of a format that often accompanies data, and so yields to other tables."""
    return is_plain_text(path) or get_table_format(path) == "spreadsheet"


def parse_partitions(path: Path, root: Path) -> dict[str, str]:
    """Returns the column values that directories such as year=2024 below `root` give to the rows at `path`."""
    matches = filter(None, map(_PARTITION_PATTERN.fullmatch, path.relative_to(root).parts[:-1]))
    return {
        urllib.parse.unquote(match[1]): urllib.parse.unquote(match[2]).replace(_NULL_PARTITION, "")
        for match in matches
        if not is_split_value(match[2])
    }


def is_split_value(value: str) -> bool:
    """Returns whether `value` is no more than the name of a split."""
    return bool(_SPLIT_VALUE_PATTERN.fullmatch(value))


def list_tables(directory: Path, max_depth: int = _MAX_DEPTH) -> list[Path]:
    """Returns the tables down to `max_depth` levels below `directory`, except submissions and the outputs of runs."""
    paths = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        depth = sum("=" not in name for name in Path(parent).relative_to(directory).parts)  # partitions nest deeply
        is_skipped = depth and not _NON_DATA_MARKERS.isdisjoint(names)
        subdirectories[:] = [] if is_skipped or depth == max_depth else filter(is_visible, subdirectories)
        names = [name for name in names if _get_suffix(name) in _FORMATS and is_visible(name) and not is_skipped]
        if sum(_get_suffix(name) in _TEXT_SUFFIXES for name in names) > _MAX_TEXT_FILE_COUNT:
            names = [name for name in names if _get_suffix(name) not in _TEXT_SUFFIXES]
        paths += [Path(parent, name) for name in names if not _IGNORED_NAME_PATTERN.search(name)]
    return sorted(paths)


def find_table_split(path: Path, root: Path) -> str | None:
    """Returns the split that the name of a table, or else of its nearest directory below `root`, denotes."""
    parts = (_COMPRESSION_PATTERN.sub("", path.name).rpartition(".")[0], *path.relative_to(root).parts[-2::-1])
    names = [name for name in parts if "=" not in name or is_split_value(name.partition("=")[2])]
    return next(filter(None, map(parse_split_name, names)), None)


def group_tables(paths: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Returns the shards of each split, "train" first. If no table is named for training, an unnamed one is used."""
    groups: dict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        groups[find_table_split(path, root)].append(path)
    if "train" not in groups and (None in groups or len(groups) == 1):
        groups["train"] = groups.pop(None if None in groups else next(iter(groups)))
    if "train" not in groups:
        raise InputError(f"{root} has no table named for training; set --dataset to one of its tables")
    return {split: select_shards(groups[split], root, split) for split in SPLITS if split in groups}


def select_shards(paths: list[Path], root: Path, split: str) -> list[Path]:
    """Returns the `paths` of one table. They must differ only in numbers and partitions, apart from secondary files."""

    def get_table_name(path: Path) -> tuple[str, ...]:
        directories = (_PARTITION_PATTERN.sub(r"\1", name) for name in path.relative_to(root).parts[:-1])
        return (*directories, _SHARD_NUMBER_PATTERN.sub("0", path.name))

    paths = [path for path in paths if not is_secondary_table(path)] or paths
    if len(set(map(get_table_name, paths))) > 1:
        names = abbreviate_names([str(path.relative_to(root)) for path in paths])
        raise InputError(f"{root} has several tables for the {split} split: {names}; keep one, or set --dataset to it")
    return paths


def _get_suffix(name: str) -> str:
    return "." + _COMPRESSION_PATTERN.sub("", name.lower()).rpartition(".")[2] if "." in name else ""
