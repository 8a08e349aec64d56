"""The interface of a dataset reader."""

from collections.abc import Callable
from typing import NamedTuple

from etils import epath

from jaxls.data.cache import DecodeOptions
from jaxls.data.column_flags import NO_COLUMN_FLAGS, ColumnFlags
from jaxls.data.dataset import Dataset, InputKind


class LoadOptions(NamedTuple):
    """Specifies where a data source finds its files and how it decodes images."""

    data_dir: epath.Path
    is_default_data_dir: bool  # whether neither `--data_dir` nor the environment has set it
    decoding: DecodeOptions
    label_column: str | None = None
    file_column: str | None = None
    column_flags: ColumnFlags = NO_COLUMN_FLAGS


class DataSource(NamedTuple):
    """Reads one kind of value of `--dataset`.

    Attributes:
        matches: Returns whether this source reads a value of `--dataset`.
        load: Returns the dataset. Images of another size than `decoding.size_policy` selects are resized afterward.
        names: The names of its built-in, immutable datasets. They are suggested for a misspelled value.
        is_path: Whether the value is a local path, which a run stores in absolute form.
        find_input_kind: Takes the values of `--dataset` and `--file_column`, and reads no more than headers.
        reads_tables: Whether `--label_column` and `--file_column` can apply.
    """

    matches: Callable[[str], bool]
    load: Callable[[str, LoadOptions], Dataset]
    names: tuple[str, ...] = ()
    is_path: bool = False
    find_input_kind: Callable[[str, str | None], InputKind] = lambda name, file_column: "image"
    reads_tables: bool = False
