"""Simultaneous confidence intervals for paired differences, which account for the seeds and the finite test set.

The variance of a mean difference has three components: seeds, test examples, and their interaction (which examples
a given seed classifies correctly). The variance over seeds estimates the first plus the third. A jackknife over test
examples estimates the second plus the third, so the third is subtracted from it. See docs/metrics.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

BETTER, WORSE, EQUIVALENT, UNDETECTABLE = "better", "worse", "equivalent", "no detectable difference"
MORE_SEEDS, MORE_TEST_DATA = "more seeds", "more test data"
_SIGNIFICANCE_LEVEL = 0.05
_MAX_SUGGESTED_SEEDS = 30
_MAX_BORROWED_DEGREES_OF_FREEDOM = 4
_UNPOOLED_SHARE, _BASELINE_SHARE = 0.25, 0.5  # of the significance level


@dataclass(frozen=True)
class Difference:
    """A method's metric minus the baseline's. Field names are keys of summary.json, and `None` means unknown.

    Attributes:
        difference: The mean over the seeds. A negative value favors the method.
        low: The lower bound of its confidence interval.
        high: The upper bound.
        finding: `BETTER`, `WORSE`, `EQUIVALENT` or `UNDETECTABLE`.
        would_help: For `UNDETECTABLE`, what would narrow the interval most: `MORE_SEEDS` or `MORE_TEST_DATA`.
        seeds_needed: For `UNDETECTABLE`, about how many seeds would detect this difference on this test set.
    """

    difference: float | None = None
    low: float | None = None
    high: float | None = None
    finding: str | None = None
    would_help: str | None = None
    seeds_needed: int | None = None


class _Variances(NamedTuple):
    """The variances of M differences for a single seed, from which those for any number of seeds follow."""

    seed: np.ndarray  # (M,)
    interaction: np.ndarray  # (M,)
    test: np.ndarray  # (M,)
    baseline: float  # of the mean of the M differences over the seeds, which is mostly the baseline's
    effective_count: float  # of independent, equal variances that would make their mean as precise
    num_blocks: int


def compute_paired_differences(
    differences: np.ndarray,
    replicates: np.ndarray | None = None,
    *,
    example_weight: float = 0.0,
    equivalence_margin: float = 0.0,
    max_difference: float = math.inf,
) -> Sequence[Difference]:
    """Computes the mean differences of M methods from the baseline, with 95% intervals that hold together.

    Args:
        differences: The (M, S) difference for each method and seed.
        replicates: The (M, S, G) jackknife replicates of `differences`. Without them, only the seeds' variance counts.
        example_weight: 1/N for an error rate on N independent examples, and 0 for other metrics.
        equivalence_margin: An interval that contains zero and lies within this distance of it is `EQUIVALENT`.
        max_difference: The largest possible magnitude of a difference, to which the intervals are clipped.

    Returns:
        The M differences. They have no interval with fewer than 2 seeds or blocks, or if the variance is zero.
    """
    num_methods, num_seeds = differences.shape
    if not differences.size:
        return [Difference()] * num_methods
    means = differences.mean(1).tolist()
    if num_seeds < 2 or (replicates is not None and replicates.shape[2] < 2):
        return list(map(Difference, means))
    variances = _estimate_variances(differences, replicates)
    # Small counts underestimate their variance, so add one discordant pair each way (Bonett and Price, 2012).
    variances = variances._replace(test=variances.test + 2 * example_weight**2)
    seed_counts = range(num_seeds, max(num_seeds, _MAX_SUGGESTED_SEEDS) + 1)
    seed_terms = np.stack([_compute_seed_terms(variances, count) for count in seed_counts], 1)
    test_terms = _compute_squared_quantile(variances.num_blocks - 1, num_methods) * variances.test

    def create_difference(mean: float, seed_terms: np.ndarray, test_term: float) -> Difference:
        margins = np.sqrt(seed_terms + test_term).tolist()
        if margins[0] < 1e-9 * abs(mean):  # identical differences give no estimate of the variance
            return Difference(mean)
        interval = Difference(mean, max(mean - margins[0], -max_difference), min(mean + margins[0], max_difference))
        if abs(mean) > margins[0]:
            return replace(interval, finding=BETTER if mean < 0 else WORSE)
        if abs(mean) + margins[0] < equivalence_margin:
            return replace(interval, finding=EQUIVALENT)
        seeds_needed = next((count for count, each in zip(seed_counts, margins, strict=True) if each < abs(mean)), None)
        would_help = MORE_SEEDS if seeds_needed or seed_terms[0] >= test_term else MORE_TEST_DATA
        return replace(interval, finding=UNDETECTABLE, would_help=would_help, seeds_needed=seeds_needed)

    return list(map(create_difference, means, seed_terms, test_terms, strict=True))


def _estimate_variances(differences: np.ndarray, replicates: np.ndarray | None) -> _Variances:
    num_methods, num_seeds = differences.shape
    interaction, test, num_blocks = np.zeros(num_methods), np.zeros(num_methods), 2
    if replicates is not None:
        num_blocks = replicates.shape[2]
        centered = replicates - replicates.mean(2, keepdims=True)
        interaction = (num_blocks - 1) * centered.var(1, ddof=1).mean(1)
        test = np.maximum((num_blocks - 1) * centered.mean(1).var(1) - interaction / num_seeds, 0)
    # Satterthwaite's approximation, on each method's own residuals. The baseline is the row of zeros.
    values = np.vstack([np.zeros(num_seeds), differences])
    residuals = (values - values.mean(0)).var(1)
    effective_count = np.clip(residuals.sum() ** 2 / (np.square(residuals).sum() or 1) - 1, 1, num_methods)
    baseline = differences.mean(0).var(ddof=1)
    return _Variances(differences.var(1, ddof=1), interaction, test, baseline, effective_count, num_blocks)


def _compute_seed_terms(variances: _Variances, num_seeds: int) -> np.ndarray:
    """Returns the seeds' (M,) part of the squared margins. Each variance has its own t quantile (Banerjee, 1961)."""
    num_methods, own_degrees = len(variances.seed), num_seeds - 1
    pooled_degrees = own_degrees * variances.effective_count
    moderated_degrees = min(pooled_degrees, own_degrees + _MAX_BORROWED_DEGREES_OF_FREEDOM)
    pooled_terms = np.maximum.reduce(
        np.broadcast_arrays(
            _compute_squared_quantile(pooled_degrees, num_methods) * variances.seed.mean(),
            # These bounds keep the level when a method, or the baseline, varies far more than the others.
            _compute_squared_quantile(moderated_degrees, num_methods) * variances.seed,
            _compute_squared_quantile(own_degrees, 1) * variances.seed,
            _compute_squared_quantile(own_degrees, min(num_methods, 1 / _BASELINE_SHARE)) * variances.baseline,
        )
    )
    # This one keeps such a method from widening the intervals of all the others.
    unpooled_terms = _compute_squared_quantile(own_degrees, num_methods / _UNPOOLED_SHARE) * variances.seed
    # A few seeds can agree by chance. The interaction is a lower bound on their variance, and is well estimated.
    min_terms = _compute_squared_quantile(variances.num_blocks - 1, num_methods) * variances.interaction
    return np.maximum(np.minimum(pooled_terms, unpooled_terms), min_terms) / num_seeds


def _compute_squared_quantile(degrees_of_freedom: float, num_comparisons: float) -> float:
    """Returns the square of Student's two-sided quantile, with Bonferroni's correction."""
    return float(stdtrit(degrees_of_freedom, 1 - _SIGNIFICANCE_LEVEL / (2 * num_comparisons))) ** 2
