"""Formats metric values for a comparison, in which lower is always better."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxls.comparison.results import MetricSummary
from jaxls.evaluation.metrics import Metric


def read_metric(metric: Metric, result: Mapping[str, Any] | None) -> float | None:
    """Returns `metric` from a run's `result`, an accuracy as an error rate, or `None` if it is absent or not finite."""
    value = (result or {}).get(metric.key)
    if value is None or not math.isfinite(value):
        return None
    return 1 - value if metric.higher_is_better else value


def format_value(metric: Metric, value: float | None) -> str:
    """Returns `value` in percent if `metric` is a fraction, and a dash for `None`."""
    return "–" if value is None else f"{value:.2%}" if metric.is_fraction else f"{value:.3f}"


def format_difference(metric: Metric, value: float | None) -> str:
    """Returns `value` with its sign, in percentage points if `metric` is a fraction, and a dash for `None`."""
    return "–" if value is None else f"{100 * value:+z.2f}" if metric.is_fraction else f"{value:+z.3f}"


def format_interval(metric: Metric, stats: MetricSummary) -> str:
    """Returns the confidence interval in `stats` as "low to high", or an empty string if there is none."""
    if stats["low"] is None:
        return ""
    return f"{format_difference(metric, stats['low'])} to {format_difference(metric, stats['high'])}"


def format_bound(metric: Metric, differences: Sequence[MetricSummary]) -> str:
    """Returns the largest magnitude in the intervals of `differences`, rounded up, such as "0.6 points"."""
    bound = math.ceil(1000 * max(max(-stats["low"], stats["high"]) for stats in differences))
    return f"{bound / 10:.1f} points" if metric.is_fraction else f"{bound / 1000:g}"
