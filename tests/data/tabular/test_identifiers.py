import numpy as np
import pyarrow as pa
import pytest

from jaxls.data.column_flags import ColumnFlags
from jaxls.data.sources.registry import TABLE_KEY, load_dataset
from jaxls.errors import InputError

ROWS = np.arange(120)
PATIENTS = ROWS // 6
LABELS = PATIENTS % 2
FEATURES = {"f": np.random.default_rng(0).normal(size=120)}
SHUFFLED = np.random.default_rng(0).choice(10**5, 120, replace=False)


def load(columns, **flags):
    return load_dataset(
        {TABLE_KEY: pa.table({**FEATURES, "label": LABELS, **columns})}, column_flags=ColumnFlags(**flags)
    )


def list_feature_names(dataset):
    return [column["name"] for column in dataset.table_encoding["columns"]]


def count_shared_patients(dataset):
    return len(set(PATIENTS[dataset.train.rows]) & set(PATIENTS[dataset.test.rows]))


@pytest.mark.parametrize("name", ["patient_id", "PatientID", "patientid", "patient_nbr", "subject", "id", "storeid"])
def test_id_column_whose_values_repeat_is_the_group(name):
    dataset = load({name: PATIENTS})
    assert (count_shared_patients(dataset), list_feature_names(dataset)) == (0, ["f"])
    assert f"Group column: {name}" in dataset.notes


def test_group_column_flag_names_another_column_or_none():
    assert count_shared_patients(load({"ward": PATIENTS}, group_column="ward")) == 0
    assert count_shared_patients(load({"patient_id": PATIENTS}, group_column="none")) > 0


def test_group_is_the_id_of_a_person_among_several():
    assert "Group column: user_id" in load({"item_id": ROWS % 7, "user_id": PATIENTS}).notes


@pytest.mark.parametrize(
    "columns",
    [
        {"sex_id": ROWS % 3},
        {"Unnamed: 0": ROWS % 60},
        {"order_id": SHUFFLED},
        {"label": ROWS % 6, "class_id": ROWS % 6},
    ],
)
def test_id_column_of_few_values_row_numbers_or_classes_is_not_the_group(columns):
    assert load(columns).table_encoding["group_column"] is None


def test_rows_with_a_blank_id_are_not_one_group():
    dataset = load({"patient_id": [None if row >= 60 else row // 6 for row in ROWS]}).merge_test()
    assert len(set(dataset.train.groups)) == 10 + 60


@pytest.mark.parametrize(
    "name", ["customerid", "CUSTOMERID", "CustomerId", "customer-no", "custID", "idcustomer", "hhid"]
)
def test_id_in_any_spelling_is_not_a_feature(name):
    assert list_feature_names(load({name: SHUFFLED})) == ["f"]


@pytest.mark.parametrize("name", ["income", "amountpaid", "uric_acid", "max_bid", "thyroid", "visit_number"])
def test_sorted_integers_are_a_feature(name):
    assert list_feature_names(load({name: np.sort(SHUFFLED)})) == ["f", name]


@pytest.mark.parametrize(
    "values",
    [
        np.array(["no", "yes"])[LABELS],
        LABELS * 2.5,
        [None if row % 40 == 0 else ("no", "yes")[label] for row, label in enumerate(LABELS)],
        [None if row % 40 == 0 else int(label) for row, label in enumerate(LABELS)],
        [(None, "yes")[label] for label in LABELS],
    ],
)
def test_copy_of_the_label_under_any_name_is_left_out(values):
    assert "Ignored columns (copies of the labels): alive" in load({"alive": values}).notes
    assert list_feature_names(load({"alive": values}, feature_columns="f,alive")) == ["f", "alive"]


def test_strong_feature_is_not_a_copy_of_the_label():
    assert list_feature_names(load({"smoker": np.where(ROWS % 30, LABELS, 1 - LABELS)})) == ["f", "smoker"]


def test_column_of_train_and_test_under_any_name_is_the_split():
    dataset = load({"phase": ["Test"] * 30 + ["train"] * 90})
    assert (dataset.test.size, dataset.has_own_test, list_feature_names(dataset)) == (30, True, ["f"])
    assert list_feature_names(load({"mode": ["train", "bus", "car"] * 40})) == ["f", "mode"]


def test_column_flags_overrule_the_inferred_roles():
    columns = {"zip": ROWS % 3, "store_id": ROWS % 7, "weight, kg": ROWS % 5}
    dataset = load(columns, categorical_columns="ZIP, store_id", ignore_columns='"weight, kg"')
    kinds = [(column["name"], column["kind"]) for column in dataset.table_encoding["columns"]]
    assert kinds == [("f", "number"), ("zip", "category"), ("store_id", "category")]
    assert dataset.table_encoding["group_column"] is None
    assert list_feature_names(load(columns, feature_columns="zip")) == ["zip"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ignore_columns": "g"}, r"no column 'g' \(--ignore_columns\)"),
        ({"group_column": "g"}, r"no column 'g' \(--group_column\)"),
        ({"feature_columns": "f,label"}, "must not name the label column"),
        ({"feature_columns": "f", "ignore_columns": "f"}, "which another flag makes a feature"),
    ],
)
def test_invalid_column_flag_raises(flags, message):
    with pytest.raises(InputError, match=message):
        load({}, **flags)


def test_groups_in_arrays_stay_in_one_split():
    arrays = {"x_train": FEATURES["f"][:, None], "y_train": LABELS, "groups_train": PATIENTS.astype(str)}
    assert count_shared_patients(load_dataset(arrays)) == 0
    assert count_shared_patients(load_dataset(arrays | {"x_train": pa.table(FEATURES)})) == 0
    assert count_shared_patients(load_dataset(arrays, column_flags=ColumnFlags("none"))) > 0
    with pytest.raises(InputError, match="groups_train must have a number or a string for each of the 120"):
        load_dataset(arrays | {"groups_train": PATIENTS[1:]})
