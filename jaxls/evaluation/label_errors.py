"""The training examples whose labels are most likely wrong."""

from typing import Any

import numpy as np

from jaxls.data.dataset import Dataset
from jaxls.evaluation.evaluator import Evaluator
from jaxls.models.variables import ModelVariables

_MAX_LISTED_EXAMPLES = 1000


def list_label_errors(
    margins: np.ndarray, evaluator: Evaluator, variables: ModelVariables, dataset: Dataset
) -> list[list[Any]]:
    """Returns the rows of suspects.csv, with a header, ranked by each label's mean margin over the whole run.

    A network fits even wrong labels in the end, but later than the others, which lowers their mean.

    Args:
        margins: (N, 2): for each training example, the sum of its margins and their total weight.
        evaluator: Of the trained model.
        variables: Its variables.
        dataset: What it was trained on.
    """
    sums, counts = np.asarray(margins).T
    means = sums / np.maximum(counts, 1e-6)
    ids = np.argsort(means, kind="stable")[:_MAX_LISTED_EXAMPLES]
    suspects = dataset.train.select(ids)
    logits = evaluator.compute_logits(variables, suspects)
    logits[np.arange(len(ids)), suspects.labels] = -np.inf
    examples = suspects.get_names()
    return [["example", "label", "likeliest_other", "margin"]] + [
        [example, dataset.class_names[label], dataset.class_names[other], round(float(margin), 4)]
        for example, label, other, margin in zip(examples, suspects.labels, logits.argmax(1), means[ids], strict=True)
    ]
