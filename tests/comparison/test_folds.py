import numpy as np
import pytest

from jaxls.comparison.folds import assign_folds
from jaxls.data.dataset import Split
from jaxls.errors import InputError


def test_assign_folds_stratifies_and_keeps_duplicates_together():
    labels, digests = np.repeat([0, 1, 2], [50, 30, 10]), np.arange(90, dtype=np.uint64)
    digests[[1, 2]] = digests[0]
    folds = assign_folds(Split.from_arrays(np.zeros((90, 2)), labels, digests), 5)
    assert len(set(folds[:3])) == 1
    assert np.bincount(folds[labels == 1]).tolist() == [6] * 5
    assert np.bincount(folds[labels == 2]).tolist() == [2] * 5


def test_assign_folds_with_too_few_distinct_examples_raises():
    with pytest.raises(InputError, match="2 distinct examples are too few for 5 folds"):
        assign_folds(Split.from_arrays(np.zeros((6, 2)), np.arange(6) % 2, np.arange(6, dtype=np.uint64) % 2), 5)
