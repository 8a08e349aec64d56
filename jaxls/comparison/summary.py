"""Builds the content of summary.json, which is the source of the tables, the verdict and most of the page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxls.comparison import verdict
from jaxls.comparison.best_estimate import estimate_selected_error
from jaxls.comparison.formatting import read_metric
from jaxls.comparison.jackknife import compute_design_effect
from jaxls.comparison.method_results import MethodResults, compute_method_results
from jaxls.comparison.notes import format_notes
from jaxls.comparison.results import ComparisonResults, MethodSummary, MetricSummary, Summary
from jaxls.comparison.statistics import Difference, compute_paired_differences
from jaxls.evaluation.metrics import METRICS, Metric

# With fewer classes, these metrics are constant.
_MIN_CLASS_COUNTS = {"top5_error": 6, "aurc_pnorm": 3}
_MAX_DIFFERENCES = {"brier": 2}


class Analysis(NamedTuple):
    """All that a report shows."""

    comparison: ComparisonResults
    methods: Sequence[MethodResults]  # the baseline first
    summary: Summary


def analyze_comparison(comparison: ComparisonResults) -> Analysis:
    methods = [compute_method_results(entry, comparison) for entry in comparison.entries]
    metrics = [metric for metric in METRICS.values() if any(_read_values(results, metric) for results in methods)]
    metrics = [metric for metric in metrics if _has_equal_settings(methods, metric)]
    metrics = [metric for metric in metrics if len(comparison.class_names) >= _MIN_CLASS_COUNTS.get(metric.name, 0)]
    differences = {metric: _compare_with_baseline(methods, metric, comparison.equivalence_margin) for metric in metrics}
    summary: dict[str, Any] = {
        "model": comparison.model_choice.selected,
        "fold_models": list(comparison.model_choice.fold_models),
        "model_scores": dict(comparison.model_choice.validation_nlls),
        "baseline": methods[0].method,
        "metric": comparison.metric,
        "tuned": bool(comparison.tunings) and comparison.learning_rate is None,
        "folds": comparison.fold_count,
        "seeds": [run.seed for run in methods[0].runs],
        "test_examples": max(results.num_test_examples for results in methods),
        "test_groups": None if comparison.test_groups is None else len(np.unique(comparison.test_groups)),
        "shared_group_examples": dict(comparison.shared_group_counts),
        "num_classes": len(comparison.class_names),
        "noisy_held_out": comparison.noisy_held_out,
        "noisy_validation": comparison.noisy_validation,
        "workdir": comparison.workdir,
        "hardware": comparison.hardware,
        "flags": comparison.flags,
        "measures": {
            metric.name: {"counts_test_set": any(metric.name in results.replicates for results in methods)}
            for metric in metrics
        },
        "methods": [
            _summarize_method(results, comparison, {metric: each[index] for metric, each in differences.items()})
            for index, results in enumerate(methods)
        ],
    }
    recommended = verdict.recommend_method(summary)
    summary["best"] = _summarize_best(summary, methods, comparison) if comparison.trains_best else None
    header = {
        "title": comparison.title,
        "recommended": recommended and recommended["method"],
        "verdict": verdict.format_verdict(summary),
        "notes": format_notes(summary),
    }
    return Analysis(comparison, methods, header | summary)


def _summarize_best(
    summary: Summary, methods: Sequence[MethodResults], comparison: ComparisonResults
) -> dict[str, Any] | None:
    """Without a recommendation, the first method that finished every seed is trained."""
    finished_rows = [row for row in summary["methods"] if not row["diverged_seeds"]]
    if not finished_rows:
        return None
    row = verdict.recommend_method(summary) or finished_rows[0]
    is_corrected = row is not finished_rows[0]
    finished = [results for results in methods if len(results.finished_runs) == len(results.runs)]
    error = estimate_selected_error(finished, comparison.metric) if is_corrected else row["measures"]["error"]["mean"]
    return {
        "method": row["method"],
        "learning_rate": row["learning_rate"],
        "estimated_error": error,
        "is_corrected_for_selection": is_corrected,
        "trains_on_test_examples": not comparison.has_own_test,
    }


def _has_equal_settings(methods: Sequence[MethodResults], metric: Metric) -> bool:
    """Returns whether all runs computed `metric` with the same flags, such as `--attack_epsilon`."""
    settings = [
        run.result.get("metric_settings", {}).get(metric.key)
        for results in methods
        for run in results.runs
        if run.result and metric.key in run.result
    ]
    return all(each == settings[0] for each in settings)


def _summarize_method(
    results: MethodResults, comparison: ComparisonResults, differences: Mapping[Metric, Difference]
) -> MethodSummary:
    tuning = comparison.tunings.get(results.entry)
    row: dict[str, Any] = {
        "entry": results.entry,
        "method": results.method,
        "learning_rate": results.learning_rate,
        "rate_is_at_edge": bool(tuning and tuning.is_at_edge),
        "fold_choices": [candidate._asdict() for candidate in tuning.fold_choices] if tuning else [],
        "diverged_seeds": [run.seed for run in results.runs if run.result is None],
        "candidates": [candidate._asdict() for candidate in results.candidates],
    }
    for key in ("temperature", "images_per_second", "train_seconds"):
        values = [run.result[key] for run in results.runs if run.result and run.result.get(key) is not None]
        row[key] = fmean(values) if values else None
    row["measures"] = {metric.name: _summarize_metric(results, metric, each) for metric, each in differences.items()}
    return row


def _summarize_metric(results: MethodResults, metric: Metric, difference: Difference) -> MetricSummary:
    values = _read_values(results, metric)
    return {
        "mean": fmean(values.values()) if values else None,
        "by_seed": [values.get(run.seed) for run in results.runs],
        **asdict(difference),
    }


def _compare_with_baseline(methods: Sequence[MethodResults], metric: Metric, margin: float) -> list[Difference]:
    """Returns a difference for each of `methods`. That of the first, the baseline, is empty."""
    baseline, *_ = values = [_read_values(results, metric) for results in methods]
    paired = [[each[seed] - baseline[seed] for seed in baseline if seed in each] for each in values]
    differences = [Difference(fmean(each) if index and each else None) for index, each in enumerate(paired)]
    # The finished seeds of a method that diverged are a biased sample, so they get no interval.
    indices = [index for index in range(1, len(methods)) if len(values[index]) == len(methods[index].runs)]
    if not (indices and baseline):
        return differences
    by_seed = [methods[index].replicates.get(metric.name, {}) for index in (0, *indices)]
    replicates = None
    if all(baseline.keys() <= each.keys() for each in by_seed):
        replicates = np.array([[each[seed] - by_seed[0][seed] for seed in baseline] for each in by_seed[1:]])
    intervals = compute_paired_differences(
        np.array([paired[index] for index in indices]),
        replicates,
        example_weight=_compute_example_weight(methods[0]) if metric.higher_is_better and replicates is not None else 0,
        equivalence_margin=margin,
        max_difference=1 if metric.is_fraction else _MAX_DIFFERENCES.get(metric.name, math.inf),
    )
    for index, interval in zip(indices, intervals, strict=True):
        differences[index] = interval
    return differences


def _compute_example_weight(baseline: MethodResults) -> float:
    """Returns the change in an error rate from one independent observation, which may be a whole group."""
    if baseline.test_groups is None or baseline.first_values is None:
        return 1 / baseline.num_test_examples
    return compute_design_effect(baseline.first_values.correct, baseline.test_groups) / baseline.num_test_examples


def _read_values(results: MethodResults, metric: Metric) -> dict[int, float]:
    """Returns the finite values of `metric`, by seed."""
    return {run.seed: value for run in results.runs if (value := read_metric(metric, run.result)) is not None}
