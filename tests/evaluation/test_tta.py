from unittest import mock

import numpy as np
import pytest

from jaxls.data.dataset import Split
from jaxls.data.preprocessing import View
from jaxls.evaluation.tta import compute_tta_logits


@pytest.mark.parametrize(("size", "offset", "augmented_count"), [(4000, 0.3, 1500), (4000, 4, 4000), (999, 0, 999)])
def test_tta_predicts_the_classes_of_full_augmentation_from_the_uncertain_examples(size, offset, augmented_count):
    """The mirror image adds `offset` to the second logit, which changes the examples with a margin below half of it."""
    margins = np.random.default_rng(0).permutation(np.linspace(0.001, 1, size, dtype=np.float32))
    plain_logits, shift = np.stack([margins, 0 * margins], 1), np.float32([0, offset])
    evaluator = mock.Mock()
    evaluator.preprocessor.list_tta_views.return_value = {View(): 0.5, View(flipped=True): 0.5}
    evaluator.compute_logits.side_effect = lambda variables, split, view: split.read_inputs() + shift
    logits = compute_tta_logits(evaluator, None, Split.from_arrays(plain_logits, np.zeros(size)), plain_logits)
    assert (logits.argmax(1) == (plain_logits + shift / 2).argmax(1)).all()
    assert sum(call.args[1].size for call in evaluator.compute_logits.mock_calls) == augmented_count
