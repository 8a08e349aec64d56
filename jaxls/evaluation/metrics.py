"""The metrics of held-out predictions. They use the true labels, never smoothed ones."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxls.evaluation import calibration, per_example, scores
from jaxls.evaluation.class_results import compute_recalls
from jaxls.evaluation.per_example import PerExampleMetrics, compute_per_example_metrics

type Predictions = dict[str, np.ndarray]  # the content of predictions.npz
type LogitsKind = Literal["raw", "scaled", "tta", "ensemble"]


@dataclasses.dataclass(frozen=True)
class MeanOf:
    """The mean of one field of `PerExampleMetrics`."""

    field: str

    def __call__(self, values: PerExampleMetrics) -> float:
        return float(getattr(values, self.field).mean())


class Metric(NamedTuple):
    """A number in result.json, and in a comparison.

    Attributes:
        key: In result.json. A metric of raw logits is also reported for the validation split, without `test_`.
        name: In a comparison, where lower is always better: a metric with `higher_is_better` is shown as 1 - value.
        title: Of that shown value.
        description: One sentence for the report.
        compute: Its function of per-example values, or `None` if a run computes it by other means.
        logits: Which test logits those values come from.
        higher_is_better: Whether the value in result.json is a fraction of correct predictions.
        is_fraction: Whether to show it in percent, and its differences in points.
    """

    key: str
    name: str
    title: str
    description: str
    compute: Callable[[PerExampleMetrics], float] | None = None
    logits: LogitsKind = "raw"
    higher_is_better: bool = False
    is_fraction: bool = True


def compute_ece(values: PerExampleMetrics) -> float:
    return calibration.compute_calibration_error(values.confidence, values.correct)


def compute_aurc(values: PerExampleMetrics) -> float:
    return scores.compute_risk_coverage_area(values.confidence, values.correct)


def compute_pnorm_aurc(values: PerExampleMetrics) -> float:
    return scores.compute_risk_coverage_area(values.pnorm_confidence, values.correct)


def compute_balanced_accuracy(values: PerExampleMetrics) -> float:
    return float(np.nanmean(compute_recalls(values, values.label.max() + 1)))


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "test_accuracy",
            "error",
            "Error",
            "The fraction of test examples that are misclassified.",
            MeanOf("correct"),
            higher_is_better=True,
        ),
        Metric(
            "test_balanced_accuracy",
            "balanced_error",
            "Balanced error",
            "The mean of the classes' error rates.",
            compute_balanced_accuracy,
            higher_is_better=True,
        ),
        Metric(
            "test_ece", "ece", "Calibration error", "The mean gap between confidence and accuracy (ECE).", compute_ece
        ),
        Metric(
            "test_ece_scaled",
            "ece_scaled",
            "Calibration error, scaled",
            "The gap that remains once the logits are divided by a temperature fitted on other held-out examples.",
            compute_ece,
            "scaled",
        ),
        Metric(
            "test_nll",
            "nll",
            "NLL",
            "Negative log-likelihood of the true label, unsmoothed.",
            MeanOf("nll"),
            is_fraction=False,
        ),
        Metric(
            "test_nll_scaled",
            "nll_scaled",
            "NLL, scaled",
            "NLL after temperature scaling.",
            MeanOf("nll"),
            "scaled",
            is_fraction=False,
        ),
        Metric(
            "test_brier",
            "brier",
            "Brier score",
            "Squared distance from the one-hot label.",
            MeanOf("brier"),
            is_fraction=False,
        ),
        Metric(
            "test_aurc",
            "aurc",
            "AURC",
            "Area under the risk-coverage curve: low if errors have low confidence.",
            compute_aurc,
        ),
        Metric(
            "test_aurc_pnorm",
            "aurc_pnorm",
            "AURC, p-norm",
            "AURC with the largest normalized logit as the confidence, which ignores each example's scale.",
            compute_pnorm_aurc,
        ),
        Metric(
            "test_top5_accuracy",
            "top5_error",
            "Top-5 error",
            "The label is not among the five likeliest.",
            MeanOf("in_top5"),
            higher_is_better=True,
        ),
        Metric(
            "test_accuracy_tta",
            "error_tta",
            "Error with TTA",
            "Error with test-time augmentation.",
            MeanOf("correct"),
            "tta",
            higher_is_better=True,
        ),
        Metric(
            "test_accuracy_ensemble",
            "error_ensemble",
            "Error of the ensemble",
            "Error of the mean probabilities of evenly spaced epochs.",
            MeanOf("correct"),
            "ensemble",
            higher_is_better=True,
        ),
        Metric(
            "test_accuracy_fgsm",
            "error_fgsm",
            "Error under FGSM",
            "Error under a one-step attack.",
            higher_is_better=True,
        ),
        Metric(
            "test_accuracy_pgd",
            "error_pgd",
            "Error under PGD",
            "Error under an attack of many steps.",
            higher_is_better=True,
        ),
        Metric(
            "test_human_cross_entropy",
            "human_cross_entropy",
            "Cross-entropy to votes",
            "Cross-entropy to the distribution of people's votes.",
            is_fraction=False,
        ),
        Metric(
            "noise_memorised", "noise_memorised", "Noise memorized", "Wrong training labels that the model predicts."
        ),
    )
}


def compute_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Returns every metric of raw (N, K) `logits` and (N,) `labels`, by its key without `test_`."""
    values = reduce_metrics(compute_per_example_metrics(logits, labels), "raw")
    return {key.removeprefix("test_"): value for key, value in values.items()}


def reduce_metrics(values: PerExampleMetrics, logits: LogitsKind) -> dict[str, float]:
    """Returns the metrics of this kind of logits, by key."""
    return {each.key: each.compute(values) for each in METRICS.values() if each.compute and each.logits == logits}


def calibrate(predictions: Predictions, *, use_validation: bool) -> dict[str, Any]:
    """Returns the keys of result.json that concern the temperature.

    Args:
        predictions: The held-out logits and labels.
        use_validation: Whether to fit on the validation split. If not, the fit is on the test split, and the scaled
            metrics are cross-fitted.
    """
    split = "validation" if use_validation else "test"
    temperature = calibration.fit_sampled_temperature(predictions[f"{split}_logits"], predictions[f"{split}_labels"])
    result = {"temperature": temperature, "temperature_split": split}
    return result | reduce_metrics(compute_scaled_test_values(predictions, result), "scaled")


def compute_scaled_test_values(predictions: Mapping[str, np.ndarray], result: Mapping[str, Any]) -> PerExampleMetrics:
    """Scores each test example with a temperature that was not fitted on it. `result` is that of `calibrate`."""
    logits, labels = predictions["test_logits"], predictions["test_labels"]
    if "test_temperatures" in predictions:  # each fold of a cross-validation has its own
        return compute_per_example_metrics(logits, labels, predictions["test_temperatures"])
    if result.get("temperature_split") != "test":
        return compute_per_example_metrics(logits, labels, result["temperature"])
    temperatures = calibration.cross_fit_temperatures(logits, labels, predictions.get("test_groups"))
    return compute_per_example_metrics(logits, labels, temperatures)


# The functions on NumPy arrays that docs/metrics.md offers to users from this module, under their public names.
score = compute_metrics
outcomes = compute_per_example_metrics
log_probabilities = per_example.compute_log_probabilities
calibration_bins = calibration.assign_calibration_bins
calibration_error = calibration.compute_calibration_error
fit_temperature = calibration.fit_temperature
risk_coverage_area = scores.compute_risk_coverage_area
vote_cross_entropy = scores.compute_vote_cross_entropy
memorisation = scores.compute_memorization
