import numpy as np
import pytest

from jaxls.comparison.best_estimate import estimate_selected_error
from jaxls.comparison.jackknife import assign_blocks, compute_mean_replicates
from jaxls.comparison.method_results import MethodResults


def create_results(errors):
    replicates = {"error": {0: compute_mean_replicates(errors, assign_blocks(len(errors)))}}
    return MethodResults("", "", None, [], [], len(errors), replicates)


def test_estimate_of_the_best_of_equal_methods_is_unbiased():
    errors = 1.0 * (np.random.default_rng(0).random((300, 10, 230)) < 0.3)
    estimates = [estimate_selected_error(list(map(create_results, study)), "error") for study in errors]
    assert errors.mean(2).min(1).mean() < 0.27
    assert np.mean(estimates) == pytest.approx(0.3, abs=0.008)


def test_estimate_of_a_clear_winner_is_its_error():
    errors = 1.0 * (np.random.default_rng(0).random((2, 230)) < np.array([[0.9], [0.1]]))
    assert estimate_selected_error(list(map(create_results, errors)), "error") == pytest.approx(errors[1].mean())
