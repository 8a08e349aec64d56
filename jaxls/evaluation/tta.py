"""Test-time augmentation, of only the examples whose predicted class it may change."""

import numpy as np

from jaxls.data.dataset import Split
from jaxls.data.preprocessing import PLAIN_VIEW
from jaxls.evaluation.evaluator import Evaluator
from jaxls.models.variables import ModelVariables

_MIN_BLOCK_SIZE, _MAX_BLOCK_COUNT = 500, 20


def compute_tta_logits(
    evaluator: Evaluator, variables: ModelVariables, split: Split, plain_logits: np.ndarray
) -> np.ndarray:
    """Returns the (N, K) weighted mean of the logits of the preprocessor's views.

    Examples are augmented in blocks, in order of the margin between their two largest `plain_logits`. After a block
    in which no predicted class changes, the rest keep their `plain_logits`.
    """
    second_largest, largest = np.partition(plain_logits, -2, axis=1)[:, -2:].T
    order, logits = np.argsort(largest - second_largest, kind="stable"), plain_logits.copy()
    for ids in np.array_split(order, np.clip(split.size // _MIN_BLOCK_SIZE, 1, _MAX_BLOCK_COUNT)):
        block = split.select(ids := np.sort(ids))
        logits[ids] = sum(
            weight * (plain_logits[ids] if view == PLAIN_VIEW else evaluator.compute_logits(variables, block, view))
            for view, weight in evaluator.preprocessor.list_tta_views().items()
        )
        if (logits[ids].argmax(1) == plain_logits[ids].argmax(1)).all():
            break
    return logits
