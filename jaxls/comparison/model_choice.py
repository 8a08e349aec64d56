"""Chooses a comparison's model on validation data, separately in each fold."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from jaxls.comparison.flags import Entry
from jaxls.comparison.results import Candidate, ModelChoice, Score, Tuning
from jaxls.comparison.setups import ModelSetup
from jaxls.comparison.trials import Trial
from jaxls.comparison.tuning import tune_entries

# An error rate on a few hundred examples is too noisy to tell two good models apart.
_CRITERION = "nll_scaled"


def choose_models(setups: Mapping[str, ModelSetup], baseline: Entry) -> ModelChoice:
    """Tunes the `baseline` method with each model, and compares their calibrated NLL. A tie goes to the first."""
    fold_count = len(next(iter(setups.values())).runner.test_splits)
    if len(setups) == 1:
        return ModelChoice(next(iter(setups)), list(setups) * fold_count, {})
    nlls = {model: _compute_fold_nlls(setup, baseline) for model, setup in setups.items()}
    fold_models = [min(nlls, key=lambda model: nlls[model][fold]) for fold in range(fold_count)]
    means = {model: fmean(each) for model, each in nlls.items()}
    selected = min(means, key=means.__getitem__)
    return ModelChoice(selected, fold_models, {model: each for model, each in means.items() if math.isfinite(each)})


def tune_chosen_models(
    setups: Mapping[str, ModelSetup], choice: ModelChoice, entries: Sequence[Entry], metric: str
) -> dict[str, Tuning]:
    """Returns the tunings of the selected model, in which each fold has the choice of its own model."""
    models = dict.fromkeys((choice.selected, *choice.fold_models))
    tunings = {model: _tune_model(setups[model], entries, metric) for model in models}
    return {
        text: tuning._replace(
            fold_choices=[tunings[model][text].fold_choices[fold] for fold, model in enumerate(choice.fold_models)]
        )
        for text, tuning in tunings[choice.selected].items()
    }


def _tune_model(setup: ModelSetup, entries: Sequence[Entry], metric: str) -> dict[str, Tuning]:
    def validate(requests: list[tuple[Candidate, int]]) -> list[Score | None]:
        return setup.runner.validate([Trial(candidate, fold, setup.config.seed) for candidate, fold in requests])

    return tune_entries(entries, setup.grid, len(setup.runner.test_splits), metric, validate)


def _compute_fold_nlls(setup: ModelSetup, baseline: Entry) -> list[float]:
    candidates = _tune_model(setup, [baseline], _CRITERION)[baseline.text].fold_choices
    scores = setup.runner.validate([Trial(each, fold, setup.config.seed) for fold, each in enumerate(candidates)])
    return [score.nll_scaled if score else math.inf for score in scores]
