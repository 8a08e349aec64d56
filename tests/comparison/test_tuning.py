import math

import pytest

from jaxls.comparison.flags import ComparisonConfig, parse_entries
from jaxls.comparison.results import Candidate, Score
from jaxls.comparison.tuning import RateGrid, tune_entries
from jaxls.smoothing.registry import METHODS, build_method
from jaxls.smoothing.strengths import STRENGTHS, set_strength, split_strength


def score_candidate(candidate, fold):
    """`hard` is best at the rate 1e-2, and `uniform` at 1e-4 with an epsilon of 0.6."""
    name, epsilon = split_strength(candidate.method)
    error = 0.05 * abs(math.log10(candidate.learning_rate) - (-2 if name == "hard" else -4)) + 0.2 - (epsilon or 0) / 9
    return Score(error, 1 - error, 1.0, 1.0)


def tune(methods, grid, score=score_candidate, fold_count=1, metric="error"):
    entries = parse_entries(ComparisonConfig(methods=methods), tune=True)
    return tune_entries(entries, grid, fold_count, metric, lambda requests: [score(*each) for each in requests])


@pytest.mark.parametrize("start", [2e-5, 2e-4, 0.05])
def test_tune_entries_from_any_start_finds_each_optimum_on_a_shared_grid(start):
    tunings = tune(("hard", "uniform"), RateGrid.from_start(start, snap=True))
    assert [each.selected for each in tunings.values()] == [("hard", 1e-2), ("uniform,epsilon=0.6", 1e-4)]
    hard_rates, uniform_rates = ({each.learning_rate for each in tuning.scores} for tuning in tunings.values())
    assert hard_rates == uniform_rates >= {3.2e-5, 0.032}
    assert not any(each.is_at_edge for each in tunings.values())


def test_tune_entries_with_a_fixed_strength_and_an_explicit_grid_tries_nothing_else():
    (tuning,) = tune(("uniform,epsilon=0.1",), RateGrid([0.01, 0.1], [0.01, 0.1])).values()
    assert list(tuning.scores) == [("uniform", 0.01), ("uniform", 0.1)]
    assert tuning.is_at_edge


def test_tune_entries_with_another_metric_selects_by_it():
    grid = RateGrid([0.01, 0.1], [0.01, 0.1])
    assert tune(("hard",), grid, metric="balanced_error")["hard"].selected.learning_rate == 0.1


def test_tune_entries_with_folds_chooses_in_each_separately():
    def score(candidate, fold):
        return score_candidate(Candidate("hard", candidate.learning_rate * 100 ** (fold == 2)), fold)

    tuning = tune(("hard",), RateGrid.from_start(1e-3, snap=True), score, fold_count=3)["hard"]
    assert [each.learning_rate for each in tuning.fold_choices] == [1e-2, 1e-2, 1e-4]
    assert tuning.selected.learning_rate == 1e-2


def test_tune_entries_when_the_initial_rates_diverge_lowers_them():
    def score(candidate, fold):
        return score_candidate(candidate, fold) if candidate.learning_rate < 0.05 else None

    assert tune(("hard",), RateGrid.from_start(1, snap=False), score)["hard"].selected.learning_rate == 0.01


def test_tune_entries_avoids_rates_too_low_to_calibrate():
    def score(candidate, fold):
        return Score(candidate.learning_rate, 0, 1, max(0.05, 100 * candidate.learning_rate))

    assert tune(("hard",), RateGrid.from_start(0.01, snap=True), score)["hard"].selected.learning_rate == 0.001


@pytest.mark.parametrize("name", STRENGTHS)
def test_strengths_are_ascending_valid_and_include_the_default(name):
    values = STRENGTHS[name].values
    assert name in METHODS and list(values) == sorted(values)
    assert split_strength(name)[1] in values
    for value in values:
        assert build_method(spec := set_strength(name, value))
        assert split_strength(spec) == (name, value)
