"""Tables of held-out predictions: by example, by class, and by pair of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxls.evaluation.per_example import PerExampleMetrics

type Rows = list[list[Any]]  # the first is the header


def compute_recalls(values: PerExampleMetrics, num_classes: int) -> np.ndarray:
    """Returns the (K,) fraction of each class's examples that are correct, or NaN for a class without examples."""
    counts = np.bincount(values.label, minlength=num_classes)
    return np.bincount(values.label, values.correct, num_classes) / np.where(counts, counts, np.nan)


def list_predictions(values: PerExampleMetrics, example_names: Sequence[str], class_names: Sequence[str]) -> Rows:
    columns = zip(example_names, values.label, values.predicted, values.confidence.round(6).tolist(), strict=True)
    return [["example", "label", "predicted", "probability"]] + [
        [name, class_names[label], class_names[predicted], confidence] for name, label, predicted, confidence in columns
    ]


def list_class_recalls(values: PerExampleMetrics, class_names: Sequence[str]) -> Rows:
    counts, recalls = np.bincount(values.label, minlength=len(class_names)), compute_recalls(values, len(class_names))
    return [["class", "examples", "recall"]] + [
        [name, count, recall if count else ""]
        for name, count, recall in zip(class_names, counts.tolist(), recalls.round(6).tolist(), strict=True)
    ]


def list_confusions(values: PerExampleMetrics, class_names: Sequence[str]) -> Rows:
    """Returns the nonzero cells of the confusion matrix, so that the size does not grow with the square of K."""
    pairs, counts = np.unique(np.column_stack([values.label, values.predicted]), axis=0, return_counts=True)
    return [["label", "predicted", "examples"]] + [
        [class_names[label], class_names[predicted], count]
        for (label, predicted), count in zip(pairs, counts.tolist(), strict=True)
    ]
