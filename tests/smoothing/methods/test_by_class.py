import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxls
from jaxls.errors import InputError
from jaxls.smoothing.registry import build_method

PROBS = np.array([[0.6, 0.3, 0.1], [0.8, 0.1, 0.1], [0.5, 0.4, 0.1]], np.float32)
LOGITS = np.log(PROBS)


def run_epoch(method, state, labels, logits=LOGITS, **options):
    return method.end_epoch(method.loss(state, logits, labels, **options)[1])


def test_ols_at_epoch_end_averages_correct_predictions_and_resets_other_rows():
    method = jaxls.ols()
    state = method.init(3)
    assert_allclose(method.targets(state, 0), [2 / 3, 1 / 6, 1 / 6], rtol=1e-6)
    state = run_epoch(method, state, np.array([0, 0, 1]))
    assert_allclose(method.soft_labels(state), [[0.7, 0.2, 0.1], [1 / 3] * 3, [1 / 3] * 3], rtol=1e-6)
    assert_allclose(method.soft_labels(method.end_epoch(state)), 1 / 3, rtol=1e-6)


def test_ols_with_mixed_label_updates_its_most_probable_class_with_that_weight():
    method = jaxls.ols()
    state = run_epoch(method, method.init(3), np.array([[0.6, 0.4, 0], [1, 0, 0], [0.3, 0.7, 0]]))
    assert_allclose(method.soft_labels(state)[0], (0.6 * PROBS[0] + PROBS[1]) / 1.6, rtol=1e-6)
    assert_allclose(method.soft_labels(state)[1], 1 / 3, rtol=1e-6)


def test_prior_from_class_counts_or_files_gives_normalized_targets(tmp_path):
    method = jaxls.prior(epsilon=0.5)
    assert_allclose(method.targets(method.init(3, class_counts=[6, 3, 1]), 2), [0.3, 0.15, 0.55], rtol=1e-6)
    np.save(tmp_path / "matrix.npy", PROBS)
    (tmp_path / "my matrix.csv").write_bytes(b'\xef\xbb\xbf6,3,1\r\n"8", 1, 1\r\n5,4,1\r\n\r\n')
    for name in ("matrix.npy", "'my matrix.csv'"):
        method = build_method(f"prior,distribution={name},epsilon=1")
        assert_allclose(method.targets(method.init(3), np.arange(3)), PROBS, rtol=1e-6)
    with pytest.raises(InputError, match="4 classes"):
        method.init(4)


def test_ols_with_max_confidence_freezes_a_row_until_an_epoch_without_correct_predictions():
    method, labels = jaxls.ols(max_confidence=0.75), np.array([0])
    state = method.init(3)
    for index, expected in [(0, PROBS[0]), (1, PROBS[1]), (2, PROBS[1])]:
        state = run_epoch(method, state, labels, LOGITS[None, index])
        assert_allclose(method.soft_labels(state)[0], expected, rtol=1e-6)
    assert_allclose(method.soft_labels(method.end_epoch(state)), 1 / 3, rtol=1e-6)


def test_ols_with_scale_2_is_the_sum_of_the_hard_and_soft_losses():
    method, labels = jaxls.ols(scale=2), np.arange(3)
    assert_allclose(method.loss(method.init(3), LOGITS, labels)[0], -np.diag(LOGITS).mean() - LOGITS.mean(), rtol=1e-6)


def test_ols_with_zero_init_trains_the_first_epoch_on_the_hard_term_alone():
    method = jaxls.ols(zero_init=True)
    state = method.init(3)
    assert_allclose(method.targets(state, 0), [0.5, 0, 0])
    assert_allclose(method.targets(method.end_epoch(state), 0), [2 / 3, 1 / 6, 1 / 6], rtol=1e-6)
