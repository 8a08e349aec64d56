"""Run this file to print the false positive rates and the power in docs/metrics.md."""

import itertools

import numpy as np
import pytest
from scipy import stats

from jaxls.comparison.formatting import read_metric
from jaxls.comparison.jackknife import assign_blocks, compute_mean_replicates, compute_replicates
from jaxls.comparison.statistics import BETTER, EQUIVALENT, UNDETECTABLE, compute_paired_differences
from jaxls.evaluation.metrics import METRICS, reduce_metrics
from jaxls.evaluation.per_example import compute_per_example_metrics

# The standard deviations of the effects that add up to an example's difficulty, besides its own, which has 1.
METHOD_EFFECT = 0.3  # for each method and example, the same for every seed
SEED_EFFECT = 0.02  # for each run, the same for every example
RESIDUAL = 0.4  # for each run and example
# Factors of SEED_EFFECT, by the method's index. The baseline has index 0.
VARIANCE_PATTERNS = {
    "equal": lambda index: 1,
    "one method 10 times": lambda index: 10 if index == 1 else 1,
    "half of them 4 times": lambda index: 4 if index % 2 else 1,
    "the baseline 5 times": lambda index: 5 if index == 0 else 1,
}


def simulate_findings(num_seeds, num_methods, num_examples, num_trials, improvement=0.0, variance_pattern="equal"):
    """Returns the (num_trials, num_methods - 1) findings on error. Each trial draws a new test set and new seeds.

    An example is misclassified if its difficulty exceeds a threshold. The error rate is 10%, minus `improvement` for
    the last method.
    """
    generator = np.random.default_rng([num_seeds, num_methods, num_examples])
    groups = assign_blocks(num_examples)
    thresholds = np.full((num_methods, 1, 1), stats.norm.isf(0.1))
    thresholds[-1] = stats.norm.isf(0.1 - improvement)
    seed_effects = SEED_EFFECT * np.reshape(
        list(map(VARIANCE_PATTERNS[variance_pattern], range(num_methods))), (-1, 1, 1)
    )
    thresholds *= np.sqrt(1 + METHOD_EFFECT**2 + seed_effects**2 + RESIDUAL**2)

    def sample_normal(*shape):
        return generator.standard_normal(shape, np.float32)

    findings = []
    for _ in range(num_trials):
        difficulty = (
            sample_normal(1, 1, num_examples)
            + METHOD_EFFECT * sample_normal(num_methods, 1, num_examples)
            + seed_effects * sample_normal(num_methods, num_seeds, 1)
            + RESIDUAL * sample_normal(num_methods, num_seeds, num_examples)
        )
        errors = 1.0 * (difficulty > thresholds)
        differences = errors[1:] - errors[0]
        replicates = np.apply_along_axis(compute_mean_replicates, 2, differences, groups)
        results = compute_paired_differences(differences.mean(2), replicates, example_weight=1 / num_examples)
        findings.append([result.finding for result in results])
    return np.array(findings)


def estimate_false_positive_rate(num_seeds, num_methods, num_examples, num_trials, variance_pattern="equal"):
    findings = simulate_findings(num_seeds, num_methods, num_examples, num_trials, variance_pattern=variance_pattern)
    return (findings != UNDETECTABLE).any(1).mean()


def estimate_power(num_seeds, num_methods, num_examples, num_trials):
    findings = simulate_findings(num_seeds, num_methods, num_examples, num_trials, improvement=0.02)
    return (findings[:, -1] == BETTER).mean()


def estimate_false_positive_rate_by_metric(num_seeds, num_examples, num_trials):
    """Simulates the logits of three equal methods, and returns a rate for each metric of raw logits."""
    generator = np.random.default_rng([num_seeds, num_examples])
    groups, labels = assign_blocks(num_examples), np.zeros(num_examples, int)
    counts = dict.fromkeys(("error", "nll", "brier", "ece", "aurc"), 0)
    for _ in range(num_trials):
        logits = 2 * np.eye(4)[labels] + 0.9 * generator.normal(size=(num_examples, 4))
        logits = logits + 0.3 * generator.normal(size=(3, 1, num_examples, 4))
        logits = 2 * (logits + 0.3 * generator.normal(size=(3, num_seeds, num_examples, 4)))
        runs = [compute_per_example_metrics(each, labels) for each in logits.reshape(-1, num_examples, 4)]
        results = [reduce_metrics(run, "raw") for run in runs]
        for name in counts:
            values = np.reshape([read_metric(METRICS[name], result) for result in results], (3, num_seeds))
            replicates = np.reshape(
                [compute_replicates(METRICS[name], run, groups) for run in runs], (3, num_seeds, -1)
            )
            example_weight = (name == "error") / num_examples
            differences = compute_paired_differences(
                values[1:] - values[0], replicates[1:] - replicates[0], example_weight=example_weight
            )
            counts[name] += any(difference.finding != UNDETECTABLE for difference in differences)
    return {name: count / num_trials for name, count in counts.items()}


@pytest.mark.parametrize(
    ("num_seeds", "num_methods", "num_examples", "num_trials"),
    [(2, 3, 30, 200), (5, 3, 30, 200), (3, 3, 5000, 150), (5, 18, 100, 60), (2, 18, 2000, 60), (3, 18, 2000, 60)],
)
def test_paired_difference_of_equal_errors_has_low_false_positive_rate(
    num_seeds, num_methods, num_examples, num_trials
):
    assert estimate_false_positive_rate(num_seeds, num_methods, num_examples, num_trials) <= 0.05


def test_paired_difference_of_other_metrics_has_low_false_positive_rate():
    assert max(estimate_false_positive_rate_by_metric(num_seeds=3, num_examples=50, num_trials=100).values()) <= 0.05


@pytest.mark.parametrize("variance_pattern", list(VARIANCE_PATTERNS)[1:])
def test_paired_difference_with_unequal_variances_has_low_false_positive_rate(variance_pattern, monkeypatch):
    """The hardest case, in which the seeds are the only noise. The bound allows two standard errors."""
    monkeypatch.setattr("jaxls.comparison.statistics._MAX_SUGGESTED_SEEDS", 0)
    deviations = np.reshape(list(map(VARIANCE_PATTERNS[variance_pattern], range(8))), (-1, 1))
    studies = np.random.default_rng(0).normal(0, deviations, (1000, 8, 3))
    findings = [[each.finding for each in compute_paired_differences(study[1:] - study[0])] for study in studies]
    assert (np.array(findings) != UNDETECTABLE).any(1).mean() <= 0.064


def test_paired_difference_of_two_points_is_detected_among_18_methods_with_three_seeds():
    assert estimate_power(num_seeds=3, num_methods=18, num_examples=10_000, num_trials=40) >= 0.7


def compute_paired_difference(differences, replicates=None, **options):
    return compute_paired_differences(differences[None], None if replicates is None else replicates[None], **options)[0]


def test_paired_difference_within_the_margin_is_equivalent():
    differences = np.array([0.001, -0.002, 0.0, 0.002])
    assert compute_paired_difference(differences, equivalence_margin=0.01).finding == EQUIVALENT
    assert compute_paired_difference(differences, equivalence_margin=0.001).finding == UNDETECTABLE


def test_paired_difference_of_two_distant_seeds_stays_in_the_possible_range():
    result = compute_paired_difference(np.array([0.5, -0.25]), max_difference=1)
    assert (result.low, result.high) == (-1, 1)


def test_paired_difference_without_replicates_matches_t_interval_over_seeds():
    differences = np.array([0.3, 0.1, 0.25, 0.4])
    result = compute_paired_difference(differences)
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp(differences, 0).confidence_interval())


def test_paired_difference_of_identical_seeds_matches_t_interval_over_examples():
    differences = np.random.default_rng(0).normal(size=100)
    replicates = compute_mean_replicates(differences, assign_blocks(100))
    result = compute_paired_difference(np.full(3, differences.mean()), np.stack([replicates] * 3))
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp(differences, 0).confidence_interval())
    assert (result.finding, result.would_help) == (UNDETECTABLE, "more test data")


def test_paired_difference_of_independent_noise_counts_interaction_once():
    differences = np.random.default_rng(0).normal(size=(200, 1000))
    replicates = np.stack([compute_mean_replicates(row, assign_blocks(1000)) for row in differences])
    result = compute_paired_difference(differences.mean(1), replicates)
    assert result.high - result.difference == pytest.approx(1.97 / differences.size**0.5, rel=0.15)


def test_paired_difference_with_high_seed_variance_suggests_seed_count():
    result = compute_paired_difference(np.array([0.0, 1.0, 2.0]))
    assert (result.would_help, result.seeds_needed) == ("more seeds", 7)


@pytest.mark.parametrize("differences", [[], [1.0], [1.0, 1.0]])
def test_paired_difference_without_variance_estimate_has_no_finding(differences):
    assert compute_paired_difference(np.array(differences)).finding is None


if __name__ == "__main__":
    for num_methods, num_examples in itertools.product((3, 18), (100, 10_000)):
        rates = [f"{estimate_false_positive_rate(count, num_methods, num_examples, 500):.1%}" for count in (2, 3, 5)]
        powers = [f"{estimate_power(count, num_methods, num_examples, 200):.0%}" for count in (2, 3, 5)]
        print(f"| {num_methods} | {num_examples:,} | {', '.join(rates)} | {', '.join(powers)} |", flush=True)
    for pattern, num_methods in itertools.product(list(VARIANCE_PATTERNS)[1:], (3, 18)):
        rates = [f"{estimate_false_positive_rate(count, num_methods, 10_000, 500, pattern):.1%}" for count in (2, 3, 5)]
        print(f"| {num_methods} | 10,000 | {pattern} | {', '.join(rates)} |", flush=True)
    for num_examples in (30, 1000):
        print(f"5 seeds, {num_examples:,} examples:", estimate_false_positive_rate_by_metric(5, num_examples, 1000))
