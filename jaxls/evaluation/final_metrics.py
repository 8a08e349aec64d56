"""The predictions and the metrics that every run has."""

from typing import Any

import numpy as np

from jaxls.data.dataset import Dataset, Split
from jaxls.evaluation.calibration import is_validation_noisier
from jaxls.evaluation.evaluator import Evaluator
from jaxls.evaluation.metrics import METRICS, Predictions, calibrate, compute_metrics, reduce_metrics
from jaxls.evaluation.per_example import compute_per_example_metrics
from jaxls.evaluation.scores import compute_memorization
from jaxls.models.variables import ModelVariables

_MAX_FEATURE_EXAMPLES = 1000
_MAX_NOISY_EXAMPLES = 5000


def compute_predictions(
    evaluator: Evaluator, variables: ModelVariables, dataset: Dataset, known_logits: dict[str, np.ndarray]
) -> Predictions:
    """Returns the content of predictions.npz. `known_logits`, by split, are not computed again."""
    predictions: Predictions = {}
    for name, split in dataset.held_out_splits.items():
        logits = known_logits[name] if name in known_logits else evaluator.compute_logits(variables, split)
        predictions |= {f"{name}_labels": split.labels, f"{name}_logits": logits}
        predictions |= {} if split.groups is None else {f"{name}_groups": split.groups}
    sample = dataset.test.stratified_split(_MAX_FEATURE_EXAMPLES)[0]
    return predictions | {"features": evaluator.compute_features(variables, sample), "feature_labels": sample.labels}


def compute_final_metrics(
    evaluator: Evaluator, variables: ModelVariables, dataset: Dataset, predictions: Predictions
) -> dict[str, Any]:
    """Returns each held-out split's metrics, the temperature, and any memorization, by their keys in result.json."""
    metrics: dict[str, Any] = {}
    for name, split in dataset.held_out_splits.items():
        metrics |= {
            f"{name}_{key}": value
            for key, value in compute_metrics(predictions[f"{name}_logits"], split.labels).items()
        }
    if "test_logits_ensemble" in predictions:
        values = compute_per_example_metrics(predictions["test_logits_ensemble"], dataset.test.labels)
        metrics |= reduce_metrics(values, "ensemble")
    use_validation = (
        dataset.validation is not None
        and not dataset.has_noisy_validation
        and not is_validation_noisier(
            1 - metrics["validation_accuracy"], predictions["test_logits"], dataset.test.labels
        )
    )
    metrics |= calibrate(predictions, use_validation=use_validation)
    return metrics | compute_noise_metrics(evaluator, variables, dataset.train)


def compute_noise_metrics(evaluator: Evaluator, variables: ModelVariables, train: Split) -> dict[str, float]:
    """Returns the memorization by its key, if some labels of `train` are known to be wrong."""
    if not len(noisy_ids := np.flatnonzero(train.labels != train.source_labels)):
        return {}
    noisy = train.select(noisy_ids).stratified_split(_MAX_NOISY_EXAMPLES)[0]
    predicted = evaluator.compute_logits(variables, noisy).argmax(1)
    return {METRICS["noise_memorised"].key: compute_memorization(predicted, noisy.labels, noisy.source_labels)}
