import itertools

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn import metrics as reference

from jaxls.evaluation import metrics
from jaxls.evaluation.calibration import cross_fit_temperatures
from jaxls.evaluation.metrics import calibrate


def make_calibrated_logits(examples, classes=8):
    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(examples, classes))
    return logits, (logits + generator.gumbel(size=logits.shape)).argmax(-1)


def test_score_over_several_chunks_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr("jaxls.evaluation.per_example._MAX_CHUNK_LOGITS", 1000)
    logits, labels = make_calibrated_logits(600)
    probs, scores = special.softmax(logits, -1), metrics.score(logits, labels)
    assert scores["accuracy"] == pytest.approx(reference.accuracy_score(labels, logits.argmax(-1)))
    assert scores["top5_accuracy"] == pytest.approx(reference.top_k_accuracy_score(labels, logits, k=5))
    assert scores["nll"] == pytest.approx(reference.log_loss(labels, probs))
    assert scores["brier"] == pytest.approx(8 * reference.mean_squared_error(np.eye(8)[labels], probs))


def test_score_on_four_examples_matches_the_ece_and_aurc_formulas():
    confidence = np.array([0.99, 0.95, 0.7, 0.55])
    scores = metrics.score(np.log(np.column_stack([confidence, 1 - confidence])), np.array([0, 1, 0, 1]))
    assert scores["ece"] == pytest.approx((2 * (0.97 - 0.5) + 0.3 + 0.55) / 4)
    assert scores["aurc"] == pytest.approx((0 + 1 / 2 + 1 / 3 + 2 / 4) / 4)
    assert scores["top5_accuracy"] == 1


def test_risk_coverage_area_with_ties_is_the_mean_over_their_orders():
    confidence, correct = np.array([0.9, 0.8, 0.8, 0.8, 0.6]), np.array([True, False, True, True, False])
    orders = [[0, *middle, 4] for middle in itertools.permutations([1, 2, 3])]
    expected = np.mean([(~correct[order]).cumsum() / np.arange(1, 6) for order in orders])
    assert [metrics.risk_coverage_area(confidence, correct[order]) for order in orders] == pytest.approx([expected] * 6)


def test_score_with_equal_huge_or_nan_logits_is_not_inflated():
    flat = metrics.score(np.zeros((10, 10), np.float16), np.arange(10, dtype=np.uint8))
    assert (flat["accuracy"], flat["top5_accuracy"]) == (0.1, 0.5)
    assert metrics.score(np.array([[1e4, -1e4]]), np.array([1]))["nll"] == 2e4
    assert metrics.score(np.full((2, 2), np.nan), np.arange(2))["accuracy"] == 0


@pytest.mark.parametrize("scale", [0.3, 1, 4])
def test_fit_temperature_at_any_scale_minimizes_nll(scale):
    logits, labels = make_calibrated_logits(5000)
    logits *= scale
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(logits / t, -1)[np.arange(5000), labels].mean(), bounds=(0.05, 20)
    )
    assert metrics.fit_temperature(logits, labels) == pytest.approx(best.x, rel=0.005)
    assert best.x == pytest.approx(scale, rel=0.05)


def test_fit_temperature_on_degenerate_sets_is_bounded():
    logits, labels = 5 * np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)
    # For 8 correct predictions of 8, Laplace's rule of succession gives 9/10.
    assert np.exp(metrics.log_probabilities(logits, metrics.fit_temperature(logits, labels))).max() == pytest.approx(
        0.9, abs=1e-4
    )
    assert metrics.fit_temperature(logits, 1 - labels) == pytest.approx(20, rel=1e-4)
    assert metrics.fit_temperature(0 * logits, labels) == 1


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_fit_temperature_with_masked_classes_is_unchanged(mask):
    logits, labels = make_calibrated_logits(500)
    logits = 7 * logits.astype(np.float32)
    masked = np.pad(logits, ((0, 1), (0, 2)), constant_values=mask)
    masked[-1, 0] = 1  # an example with one class
    assert metrics.fit_temperature(masked, np.append(labels, 0)) == pytest.approx(
        metrics.fit_temperature(logits, labels)
    )


def test_calibrate_on_the_test_split_scores_no_example_with_its_own_label():
    logits, labels = make_calibrated_logits(50)
    result = calibrate({"test_logits": 3 * logits, "test_labels": labels}, use_validation=False)
    assert result["temperature"] == pytest.approx(metrics.fit_temperature(3 * logits, labels))
    temperatures = cross_fit_temperatures(3 * logits, labels)
    assert result["test_nll_scaled"] == metrics.outcomes(3 * logits, labels, temperatures).nll.mean()
    labels[0] = logits[0].argmin()
    is_changed = cross_fit_temperatures(3 * logits, labels) != temperatures
    assert (is_changed[0], is_changed.sum()) == (False, 40)


def test_vote_cross_entropy_matches_scipy():
    logits, _ = make_calibrated_logits(50)
    votes = np.random.default_rng(1).integers(0, 60, logits.shape, dtype=np.uint8)
    expected = stats.entropy(1.0 * votes, axis=1) + stats.entropy(1.0 * votes, special.softmax(logits, -1), axis=1)
    assert metrics.vote_cross_entropy(logits, votes) == pytest.approx(expected.mean())


def test_memorization_counts_only_wrong_labels():
    predicted, given, source = np.array([[0, 1, 0, 2], [0, 1, 1, 1], [0, 0, 0, 0]])
    assert metrics.memorisation(predicted, given, source) == pytest.approx(1 / 3)
    assert metrics.memorisation(predicted, source, source) == 0
