"""Reads a Parquet file, with what Hugging Face and pandas record about its columns."""

import contextlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxls.data.tabular.table import Table, check_size, convert_to_table, list_image_columns, make_unique

_PREVIEW_ROW_COUNT = 200
_CELL_BYTES = 4


def read_parquet(path: Path, *, preview: bool) -> Table:
    """Returns the table at `path`, or with `preview` its first rows. Encoded images are not read."""
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        image_columns = list_image_columns(schema)
        leaf_paths = [column.path for column in file.schema]
        name_paths = [f"{name}.path" for name in image_columns if f"{name}.path" in leaf_paths]
        selected = [name for name in schema.names if name not in image_columns] + name_paths
        if preview:
            content = next(file.iter_batches(_PREVIEW_ROW_COUNT, columns=selected), schema.empty_table())
        else:
            indices = [index for index, leaf in enumerate(leaf_paths) if leaf.split(".")[0] not in image_columns]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = (group.column(index) for group in groups for index in indices)
            check_size(
                path, sum(max(chunk.total_uncompressed_size, _CELL_BYTES * chunk.num_values) for chunk in chunks)
            )
            content = file.read(selected)
    table = convert_to_table(content, str(path))
    columns, class_names = dict(table.columns), _read_class_names(schema)
    for name in image_columns:
        has_names = f"{name}.path" in name_paths
        columns[name] = pc.struct_field(columns[name], "path") if has_names else pa.nulls(content.num_rows, pa.string())
    class_names = {
        name: names
        for name, names in class_names.items()
        if name in columns and pa.types.is_integer(columns[name].type)
    }
    for name, names in class_names.items():  # -1 marks a withheld label
        columns[name] = pa.array(names, pa.string()).take(pc.if_else(pc.less(columns[name], 0), None, columns[name]))
    return table._replace(
        columns=columns,
        image_columns=image_columns,
        class_names=class_names,
        categorical_columns=(*table.categorical_columns, *_list_pandas_categories(schema)),
    )


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # it is not from Hugging Face
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: make_unique([str(class_name) for class_name in feature["names"]])
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _list_pandas_categories(schema: pa.Schema) -> list[str]:
    """Parquet stores a `category` of integers as plain integers."""
    with contextlib.suppress(KeyError, TypeError, ValueError):  # it is not from pandas
        return [
            each["field_name"] for each in schema.pandas_metadata["columns"] if each["pandas_type"] == "categorical"
        ]
    return []
