"""Chooses a comparison's model on validation data, separately in each fold."""

import functools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from jaxls.comparison.flags import Entry
from jaxls.comparison.results import Candidate, ModelChoice, Score, Tuning
from jaxls.comparison.setups import ModelSetup
from jaxls.comparison.trials import Trial
from jaxls.comparison.tuning import select_fold_candidates, tune_entries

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
    setup = setups[choice.selected]
    tunings = tune_entries(entries, setup.grid, len(choice.fold_models), metric, functools.partial(_validate, setup))
    other_choices: dict[int, dict[str, Candidate]] = {}
    for model, setup in setups.items():
        folds = [fold for fold, each in enumerate(choice.fold_models) if each == model != choice.selected]
        other_choices |= select_fold_candidates(entries, setup.grid, folds, metric, functools.partial(_validate, setup))

    def list_choices(text: str) -> list[Candidate]:
        choices = enumerate(tunings[text].fold_choices)
        return [other_choices[fold][text] if fold in other_choices else each for fold, each in choices]

    return {text: tuning._replace(fold_choices=list_choices(text)) for text, tuning in tunings.items()}


def _validate(setup: ModelSetup, requests: list[tuple[Candidate, int]]) -> list[Score | None]:
    return setup.runner.validate([Trial(candidate, fold, setup.config.seed) for candidate, fold in requests])


def _compute_fold_nlls(setup: ModelSetup, baseline: Entry) -> list[float]:
    folds, validate = range(len(setup.runner.test_splits)), functools.partial(_validate, setup)
    choices = select_fold_candidates([baseline], setup.grid, folds, _CRITERION, validate)
    scores = validate([(choices[fold][baseline.text], fold) for fold in folds])
    return [score.nll_scaled if score else math.inf for score in scores]
