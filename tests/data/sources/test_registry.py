import pytest
from sklearn.datasets import load_digits

from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError


@pytest.mark.parametrize(("name", "message"), [("cifar_10", "did you mean 'cifar10'"), ("no/such", "not a local")])
def test_load_dataset_with_an_unknown_name_raises(name, message):
    with pytest.raises(InputError, match=message):
        load_dataset(name)


def test_load_dataset_with_a_column_flag_but_no_table_raises():
    with pytest.raises(InputError, match="--label_column requires a table, which digits is not"):
        load_dataset("digits", label_column="label")


def test_digits_are_those_of_scikit_learn():
    splits, expected = load_dataset("digits").splits.values(), load_digits()
    actual = [
        (label, *(image.ravel() / 255 * 16).round())
        for split in splits
        for label, image in zip(split.labels, split.read_inputs(), strict=True)
    ]
    assert sorted(actual) == sorted((label, *row) for label, row in zip(expected.target, expected.data, strict=True))
