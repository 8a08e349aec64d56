import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from jaxls.data.sources.registry import find_input_kind, load_dataset
from jaxls.data.tabular.schema import list_features
from jaxls.errors import InputError

ROW_COUNT = 30
COLUMNS = {
    "weight": [None if row == 3 else (7 * row) % 30 + 0.5 for row in range(ROW_COUNT)],
    "color": [("red", "blue", None)[row % 3] for row in range(ROW_COUNT)],
    "label": [("cat", "dog")[row % 2] for row in range(ROW_COUNT)],
}


def write_csv(name, columns=COLUMNS, rows=slice(None)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *list(zip(*columns.values(), strict=True))[rows]])
    return name


def drop_column(name):
    return {key: column for key, column in COLUMNS.items() if key != name}


def test_load_table_encodes_numbers_indicators_and_categories():
    dataset = load_dataset(write_csv("pets.csv"))
    assert (find_input_kind("pets.csv"), dataset.class_names, dataset.test.size) == ("vector", ("cat", "dog"), 6)
    expected = [[0.5, 0, 0, 0, 1], [7.5, 0, 0, 1, 0], [14.5, 0, 1, 0, 0], [np.nan, 1, 0, 0, 1]]
    assert_array_equal(dataset.merge_test().train.read_inputs(np.arange(4)), np.float32(expected), strict=True)


def test_load_table_from_parquet_or_with_decimal_commas_matches_the_csv():
    expected = load_dataset(write_csv("pets.csv"))
    pq.write_table(pa.table(COLUMNS), "pets.parquet")
    Path("german.csv").write_text(Path("pets.csv").read_text().replace(",", ";").replace(".", ","))
    for dataset in map(load_dataset, ("pets.parquet", "german.csv")):
        assert list_features(dataset.table_encoding) == list_features(expected.table_encoding)
        changed = dataset.compute_fingerprints().items() - expected.compute_fingerprints().items()
        assert [name for name, _ in changed] == ["the table's dialect"]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("PetId", [row % 2 for row in range(ROW_COUNT)], "ids"),
        ("", range(ROW_COUNT), "ids"),
        ("No.", [(7 * row) % 30 for row in range(ROW_COUNT)], "ids"),
        ("serial", [1000 + row**2 for row in range(ROW_COUNT)], "ids"),
        ("name", [f"pet {row}" for row in range(ROW_COUNT)], "text with mostly distinct values"),
        ("label_index", [row % 2 for row in range(ROW_COUNT)], "copies of the labels"),
    ],
)
def test_load_table_with_a_column_that_would_leak_ignores_and_reports_it(name, values, reason):
    dataset = load_dataset(write_csv("pets.csv", {name: values} | COLUMNS))
    assert [column["name"] for column in dataset.table_encoding["columns"]] == ["weight", "color"]
    assert f"Ignored columns ({reason}): {name}" in dataset.describe()


def test_load_table_with_invisible_differences_in_cells_merges_them():
    cells = ["New York", "New\xa0York", "New  York\u200b", "Oslo", "Oslo\t"] * 6
    pq.write_table(pa.table({"city": cells, "label": cells[::-1]}), "pets.parquet")
    dataset = load_dataset("pets.parquet")
    assert list(dataset.class_names) == dataset.table_encoding["columns"][0]["categories"] == ["New York", "Oslo"]


def test_load_table_with_an_id_column_names_examples_by_it():
    dataset = load_dataset(write_csv("pets.csv", {"id": [f"p{row}" for row in range(ROW_COUNT)]} | COLUMNS))
    assert dataset.test.get_names() == [f"p{row}" for row in dataset.test.rows]


def test_load_table_with_a_test_table_fits_the_encoding_on_the_training_rows():
    write_csv("pets/train.csv", rows=slice(4, None))
    write_csv("pets/test.csv", {"Label": ["cat"], "Color": ["green"], "weight": [None]})
    dataset = load_dataset("pets")
    assert (find_input_kind("pets"), dataset.has_own_test, dataset.train.size) == ("vector", True, 26)
    assert_array_equal(dataset.test.read_inputs(), [[np.nan, 0, 0, 0]])


@pytest.mark.parametrize("name", ["pets", "pets/train.csv"])
def test_load_table_beside_an_unlabeled_test_table_takes_the_absent_column_as_labels(name):
    write_csv("pets/train.csv", {"Survived": COLUMNS["label"]} | drop_column("label"))
    write_csv("pets/test.csv", drop_column("label"))
    write_csv("pets/sample_submission.csv", {"Survived": COLUMNS["label"]})
    dataset = load_dataset(name)
    assert (dataset.class_names, dataset.has_own_test) == (("cat", "dog"), False)
    assert "test.csv" in dataset.describe()


def test_load_table_with_a_split_column_and_unlabeled_rows_uses_the_labeled_ones():
    splits = ["Test"] * 4 + ["val"] * 6 + ["train"] * 20
    dataset = load_dataset(write_csv("pets.csv", COLUMNS | {"split": splits, "label": ["NA", "1.0"] + [0, 1] * 14}))
    assert (dataset.class_names, dataset.train.size, dataset.validation.size) == (("0", "1"), 20, 6)
    assert (dataset.test.get_names(), dataset.test.labels.tolist()) == (["1", "2", "3"], [1, 0, 1])
    assert "Rows without a label dropped: 1 of 30" in dataset.notes


def test_load_table_with_a_column_of_embeddings_reads_each_number_as_a_feature():
    vectors = np.random.default_rng(0).normal(size=(ROW_COUNT, 5)).astype(np.float32)
    pq.write_table(pa.table({"embedding": list(vectors), "label": COLUMNS["label"]}), "texts.parquet")
    assert_array_equal(load_dataset("texts.parquet").merge_test().train.read_inputs(), vectors)


@pytest.mark.parametrize(
    ("columns", "label_column", "message"),
    [
        (drop_column("label") | {"pet": COLUMNS["label"]}, None, "set --label_column to one of pet, color$"),
        (COLUMNS, "kind", r"no column 'kind' \(--label_column\); it has weight, color, label"),
        (COLUMNS, "Weight", "non-integer numbers such as 0.5"),
        (COLUMNS | {"label": range(ROW_COUNT)}, None, "30 distinct values in 30 rows"),
        (COLUMNS | {"label": ["Cat", "cat", "dog"] * 10}, None, "both 'Cat' and 'cat'"),
        (COLUMNS | {"weight": ["inf"] * ROW_COUNT}, None, "column 'weight' of pets.csv has inf"),
        ({"text": [f"a {row}" for row in range(ROW_COUNT)], "label": COLUMNS["label"]}, None, "text to embeddings"),
        ({"weight": [], "label": []}, None, "has no rows"),
    ],
)
def test_load_table_that_is_invalid_or_ambiguous_raises(columns, label_column, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_csv("pets.csv", columns), label_column=label_column)


def test_load_directory_with_unrelated_tables_lists_them():
    write_csv("pets/new.csv")
    write_csv("pets/old.csv")
    with pytest.raises(InputError, match=r"several tables for the train split: new\.csv, old\.csv"):
        load_dataset("pets")


def test_load_partitioned_parquet_reads_one_table_with_the_partitions_as_columns():
    pq.write_to_dataset(pa.table(COLUMNS), "pets", partition_cols=["color", "label"])
    dataset = load_dataset("pets")
    assert list_features(dataset.table_encoding) == list_features(load_dataset(write_csv("pets.csv")).table_encoding)
    assert (dataset.class_names, dataset.merge_test().train.size) == (("cat", "dog"), ROW_COUNT)


def test_load_parquet_with_a_category_of_integers_encodes_it_as_one():
    pd.DataFrame({"zip": pd.Categorical([10, 20, 30] * 10), "label": COLUMNS["label"]}).to_parquet("pets.parquet")
    assert load_dataset("pets.parquet").table_encoding["columns"][0]["categories"] == ["10", "20", "30"]


def test_load_directory_with_a_spreadsheet_beside_its_table_reads_the_table():
    write_csv("pets/data.csv")
    Path("pets/dictionary.xlsx").touch()
    assert load_dataset("pets").class_names == ("cat", "dog")


def test_load_table_without_any_class_like_column_lists_the_candidates():
    with pytest.raises(InputError, match="set --label_column to one of b, a"):
        load_dataset(write_csv("pets.csv", {"a": [0.5, 1.5], "b": [2.5, 3.5]}))
