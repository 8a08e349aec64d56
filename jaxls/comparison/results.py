"""The records that a comparison passes to its report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

import numpy as np

type Summary = Mapping[str, Any]  # the content of summary.json
type MethodSummary = Mapping[str, Any]  # an element of its "methods"
type MetricSummary = Mapping[str, Any]  # a value of that element's "measures"


class Candidate(NamedTuple):
    """One setting of a method."""

    method: str  # a canonical spec
    learning_rate: float


class Score(NamedTuple):
    """The metrics of a candidate on validation data, by their names, and the temperature that was fitted there."""

    error: float
    balanced_error: float
    nll_scaled: float
    temperature: float

    @staticmethod
    def average(scores: Sequence[Score | None]) -> Score | None:
        """Returns `None`, which stands for divergence, if any of `scores` is."""
        if None in scores:
            return None
        errors, balanced_errors, nlls, temperatures = zip(*filter(None, scores), strict=True)
        return Score(fmean(errors), fmean(balanced_errors), fmean(nlls), geometric_mean(temperatures))


class Tuning(NamedTuple):
    """The outcome of tuning one value of `--methods`.

    Attributes:
        selected: Of the folds' choices, the one with the best mean score. It is the setting to use on all the data.
        fold_choices: The candidate that each fold is tested with.
        scores: The mean scores of the candidates that every fold has tried.
        is_at_edge: Whether the selected rate is the lowest or the highest that may be tried.
    """

    selected: Candidate
    fold_choices: Sequence[Candidate]
    scores: Mapping[Candidate, Score | None]
    is_at_edge: bool


class ModelChoice(NamedTuple):
    """The model of a comparison, which may have been chosen among several.

    Attributes:
        selected: The model with the best mean score. It is the one to use on all the data.
        fold_models: The model that each fold is tested with.
        validation_nlls: The calibrated NLL of the baseline with each model that finished, or empty without a choice.
    """

    selected: str
    fold_models: Sequence[str]
    validation_nlls: Mapping[str, float]


class SoftLabels(NamedTuple):
    """The (C, C) submatrices of a run's (K, K) soft-label matrices, for C selected classes."""

    final: np.ndarray | None
    by_epoch: dict[int, np.ndarray]


@dataclass(frozen=True)
class Run:
    """One method trained with one seed.

    Attributes:
        method: A spec, such as "uniform,epsilon=0.1".
        seed: Runs with the same seed are paired.
        result: The content of result.json, or `None` if the run diverged.
        history: The records of metrics.jsonl.
        read_predictions: Loads predictions.npz on demand, so that only one run's logits are in memory at a time. It
            is never called for a run that diverged.
        read_soft_labels: Takes class indices, and loads only their rows and columns of the soft labels.
    """

    method: str
    seed: int
    result: dict[str, Any] | None
    history: list[dict[str, Any]]
    read_predictions: Callable[[], Mapping[str, np.ndarray]]
    read_soft_labels: Callable[[Sequence[int]], SoftLabels]


@dataclass(frozen=True)
class ComparisonResults:
    """The runs of methods × seeds on one dataset and recipe.

    Attributes:
        entries: The runs, candidates × seeds, for each value of `--methods`, such as "uniform,epsilon=0.05,0.1". All
            entries have the same seeds, and the first is the baseline.
        class_names: The name of each class, in the order of the logits.
        title: The report's title, such as "speednet on cifar10".
        flags: The text of a flag file that reproduces the comparison.
        hardware: A description of the devices.
        noisy_held_out: Whether the test labels have the same source as the training labels, and so may be as noisy.
        noisy_validation: Whether the label noise of the training split also applies to the validation split.
        workdir: The comparison's directory.
        tunings: By entry, or empty if candidates are chosen from `entries`.
        learning_rate: The rate of every run, or `None` if it was tuned.
        fold_count: The number of test folds whose predictions each run merges.
        metric: The name of the metric that the recommendation rests on.
        equivalence_margin: The flag's value.
        trains_best: Whether the comparison ends with a run in best/.
        has_own_test: Whether the test split is the user's, and so is never trained on.
        has_learned_features: Whether the input of the model's head depends on the method.
        example_names: The name of each test example, or none.
        model_choice: The model, and those that it was chosen from.
        test_groups: The (N,) group of each test example, if any are related.
        shared_group_counts: By held-out split of the user's, the number of its examples whose group is in training.
    """

    entries: dict[str, list[Run]]
    class_names: Sequence[str]
    title: str
    flags: str
    hardware: str
    noisy_held_out: bool = False
    noisy_validation: bool = False
    workdir: str = ""
    tunings: Mapping[str, Tuning] = field(default_factory=dict)
    learning_rate: float | None = None
    fold_count: int = 1
    metric: str = "error"
    equivalence_margin: float = 0.01
    trains_best: bool = False
    has_own_test: bool = True
    has_learned_features: bool = True
    example_names: Sequence[str] = ()
    model_choice: ModelChoice = field(default_factory=lambda: ModelChoice("", (), {}))
    test_groups: np.ndarray | None = None
    shared_group_counts: Mapping[str, int] = field(default_factory=dict)


def average_histories(histories: Sequence[Sequence[Mapping[str, Any]]]) -> list[dict[str, float]]:
    """Returns a record for each epoch, with the mean of each key over the histories that have it."""
    values: dict[int, dict[str, list[float]]] = {}
    for record in (record for history in histories for record in history):
        for key, value in record.items():
            if isinstance(value, int | float):
                values.setdefault(record["epoch"], {}).setdefault(key, []).append(value)
    return [{key: sum(each) / len(each) for key, each in values[epoch].items()} for epoch in sorted(values)]
