import pyarrow as pa
import pytest

from jaxls.data.column_flags import ColumnFlags
from jaxls.data.sources.registry import TABLE_KEY, load_dataset
from jaxls.errors import InputError


def load(cells, missing_labels=None):
    labels = cells * 10
    table = pa.table({"f": [row / 7 for row in range(len(labels))], "label": labels})
    return load_dataset({TABLE_KEY: table}, column_flags=ColumnFlags(missing_labels=missing_labels))


def test_markers_among_text_labels_are_missing_labels():
    dataset = load(["male", "None", "NA", "?", "null", "#N/A"])
    assert dataset.class_names == ("None", "male")
    assert "Rows without a label dropped: 40 of 60" in dataset.notes


@pytest.mark.parametrize(
    ("cells", "missing_labels", "expected"),
    [
        (["EU", "NA", "?", ""], "none", ("?", "EU", "NA")),
        (["EU", "NA", "?", ""], "?", ("EU", "NA")),
        (["-1", "0", "1"], None, ("-1", "0", "1")),
        (["−1", "+1"], None, ("-1", "1")),
        (["-1.0", "0", "1", "2"], "-1", ("0", "1", "2")),
        (["-1", "0", "1", "2"], "none", ("-1", "0", "1", "2")),
        (["9.0e+00", "1.0e+01", "1.100000000000000000e+01", "NA"], None, ("9", "10", "11")),
        (["Shirts, men", "Shirts, women"], None, ("Shirts, men", "Shirts, women")),
    ],
)
def test_labels_give_the_expected_classes(cells, missing_labels, expected):
    assert load(cells, missing_labels).class_names == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["cat", "dog", "cat|dog"], r"'cat\|dog', which combines other labels.*binary_cross_entropy"),
        (["cat", "dog", "dog, cat"], "binary_cross_entropy"),
        ([["cat"], ["cat", "dog"]], "binary_cross_entropy"),
        (["-1", "0", "1", "2"], "set --missing_labels=-1"),
        (["1.5e+00", "2"], "non-integer"),
    ],
)
def test_labels_that_are_not_classes_raise(cells, message):
    with pytest.raises(InputError, match=message):
        load(cells)
