"""Selects each method's best candidate, and reduces its runs' logits to the statistics that the report needs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxls.comparison import jackknife
from jaxls.comparison.results import Candidate, ComparisonResults, Run, Score
from jaxls.evaluation.calibration import CALIBRATION_BINS, assign_calibration_bins
from jaxls.evaluation.metrics import METRICS, LogitsKind, compute_scaled_test_values, reduce_metrics
from jaxls.evaluation.per_example import PerExampleMetrics, compute_per_example_metrics


class CandidateSummary(NamedTuple):
    """One candidate, with means over its finished seeds or folds. Field names are keys of summary.json."""

    method: str
    learning_rate: float | None
    diverged_seeds: list[int]
    validation_accuracy: float | None
    validation_balanced_accuracy: float | None
    validation_nll: float | None  # after temperature scaling, if the comparison is tuned


class ReliabilityBins(NamedTuple):
    """Sums over the test predictions in each confidence bin. Each field is (CALIBRATION_BINS,)."""

    counts: np.ndarray
    confidence_sums: np.ndarray
    correct_counts: np.ndarray


@dataclass
class MethodResults:
    """The results for one `--methods` flag.

    Attributes:
        entry: The value of the flag, such as "uniform,epsilon=0.05,0.1".
        method: The spec of the selected candidate.
        learning_rate: Its learning rate.
        candidates: Every candidate, the selected one included.
        runs: The runs of the selected candidate, in order of seed.
        num_test_examples: The size of the test split, or 0 if every run diverged.
        replicates: The (G,) jackknife replicates, by metric name and then by seed.
        reliability: The confidence bins of all seeds together, by kind of logits.
        first_values: The calibrated per-example values of the first finished run.
        correct_counts: For each test example, the number of finished runs that classify it correctly.
        test_groups: The (N,) group of each test example, if any are related.
    """

    entry: str
    method: str
    learning_rate: float | None
    candidates: list[CandidateSummary]
    runs: list[Run]
    num_test_examples: int = 0
    replicates: dict[str, dict[int, np.ndarray]] = field(default_factory=dict)
    reliability: dict[LogitsKind, ReliabilityBins] = field(default_factory=dict)
    first_values: PerExampleMetrics | None = None
    correct_counts: Any = 0
    test_groups: np.ndarray | None = None

    @property
    def finished_runs(self) -> list[Run]:
        """The runs that did not diverge."""
        return [run for run in self.runs if run.result is not None]


def compute_method_results(entry: str, comparison: ComparisonResults) -> MethodResults:
    """Selects the candidate of `entry`, unless tuning has, and reads its predictions, one run at a time."""
    runs = sorted(comparison.entries[entry], key=lambda run: run.seed)
    if tuning := comparison.tunings.get(entry):
        candidates = [_summarize_score(*item, seed=runs[0].seed) for item in tuning.scores.items()]
        results = MethodResults(entry, *tuning.selected, candidates, runs)
    else:
        runs_by_method: dict[str, list[Run]] = {}
        for run in runs:
            runs_by_method.setdefault(run.method, []).append(run)
        candidates = [_summarize_runs(*item, comparison.learning_rate) for item in runs_by_method.items()]
        method = min(candidates, key=functools.partial(_rank_candidate, comparison.metric)).method
        results = MethodResults(entry, method, comparison.learning_rate, candidates, runs_by_method[method])
    results.test_groups = comparison.test_groups
    results.runs = [_add_predictions(results, run) if run.result is not None else run for run in results.runs]
    return results


def _summarize_score(candidate: Candidate, score: Score | None, seed: int) -> CandidateSummary:
    if score is None:
        return CandidateSummary(*candidate, [seed], None, None, None)
    return CandidateSummary(*candidate, [], 1 - score.error, 1 - score.balanced_error, score.nll_scaled)


def _summarize_runs(method: str, runs: Sequence[Run], learning_rate: float | None) -> CandidateSummary:
    results = [run.result for run in runs if run.result is not None]
    accuracy, balanced_accuracy, nll = (
        fmean(result[key] for result in results) if results and all(key in result for result in results) else None
        for key in ("validation_accuracy", "validation_balanced_accuracy", "validation_nll")
    )
    diverged_seeds = [run.seed for run in runs if run.result is None]
    return CandidateSummary(method, learning_rate, diverged_seeds, accuracy, balanced_accuracy, nll)


def _rank_candidate(metric_name: str, candidate: CandidateSummary) -> tuple[int, float, float]:
    """Returns a sort key. Divergence comes first, because a mean over the finished seeds has survivorship bias."""
    accuracies = {"error": candidate.validation_accuracy, "balanced_error": candidate.validation_balanced_accuracy}
    # Rounded, so that equal error counts tie whatever the order of summation.
    accuracy = round(accuracies.get(metric_name) or 0.0, 10)
    return len(candidate.diverged_seeds), -accuracy, candidate.validation_nll or 0.0


def _add_predictions(results: MethodResults, run: Run) -> Run:
    """Returns `run` with the metrics that its result lacks."""
    predictions, result = run.read_predictions(), run.result or {}
    labels = predictions["test_labels"]
    values: dict[LogitsKind, PerExampleMetrics] = {}
    values["raw"] = compute_per_example_metrics(predictions["test_logits"], labels)
    if "temperature" in result:
        values["scaled"] = compute_scaled_test_values(predictions, result)
    for kind in ("tta", "ensemble"):
        if f"test_logits_{kind}" in predictions:
            values[kind] = compute_per_example_metrics(predictions[f"test_logits_{kind}"], labels)
    results.first_values = results.first_values or values.get("scaled", values["raw"])
    results.correct_counts += values["raw"].correct.astype(np.int32)

    results.num_test_examples = len(labels)
    blocks = jackknife.assign_blocks(len(labels), results.test_groups)
    for name, metric in METRICS.items():
        if metric.compute and metric.logits in values:
            replicates = jackknife.compute_replicates(metric, values[metric.logits], blocks)
            results.replicates.setdefault(name, {})[run.seed] = replicates
    for kind, kind_values in values.items():
        results.reliability[kind] = ReliabilityBins(*np.add(results.reliability.get(kind, 0), _sum_bins(kind_values)))
        result = reduce_metrics(kind_values, kind) | result
    return replace(run, result=result)


def _sum_bins(values: PerExampleMetrics) -> ReliabilityBins:
    bins = assign_calibration_bins(values.confidence)
    weights = (None, values.confidence, values.correct)
    return ReliabilityBins(*(np.bincount(bins, each, CALIBRATION_BINS) for each in weights))
