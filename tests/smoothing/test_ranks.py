import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import rankdata

from jaxls.smoothing.ranks import compute_ranks


@pytest.mark.parametrize("num_classes", [2, 7, 129, 256, 9001])
def test_compute_ranks_with_ties_signed_zeros_and_masked_classes_matches_scipy(num_classes):
    logits = np.random.default_rng(0).standard_normal((3, num_classes), np.float32)
    logits[1], logits[2, ::3] = logits[1].round(1), -np.inf
    logits[1, :2] = 0.0, -0.0
    assert_array_equal(compute_ranks(logits), rankdata(-logits, "min", axis=1))
