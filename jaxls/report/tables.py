"""Formats a summary as text for the terminal and as rows for summary.csv."""

import textwrap
from typing import Any, NamedTuple

import numpy as np

from jaxls.comparison.formatting import format_bound, format_difference, format_interval, format_value
from jaxls.comparison.results import MethodSummary, Summary
from jaxls.comparison.statistics import BETTER, EQUIVALENT, WORSE
from jaxls.comparison.summary import Analysis
from jaxls.evaluation.metrics import METRICS

_EXTRA_COLUMNS = {"ece": "ECE", "ece_scaled": "scaled", "nll": "NLL", "noise_memorised": "memorized"}
_CSV_FIELDS = ("mean", "difference", "low", "high", "finding", "would_help")


class Status(NamedTuple):
    """How a method compares with the baseline on one metric."""

    text: str
    color: str = "muted"  # a key of `charts.COLORS`, and a CSS class
    arrow: str = ""  # only for a detectable difference


_FINDING_STATUSES = {
    BETTER: Status(BETTER, "better", "↓"),
    WORSE: Status(WORSE, "worse", "↑"),
    None: Status("no interval"),
}


def get_status(summary: Summary, row: MethodSummary, metric_name: str = "error") -> Status:
    """Returns the status of `row`, which is an element of `summary["methods"]`."""
    if row["diverged_seeds"]:
        return Status(f"diverged in {len(row['diverged_seeds'])} of {len(summary['seeds'])}", "worse")
    if row is summary["methods"][0]:
        return Status("baseline")
    stats = row["measures"][metric_name]
    if (finding := stats["finding"]) == EQUIVALENT:
        return Status(f"equivalent within {format_bound(METRICS[metric_name], [stats])}")
    return _FINDING_STATUSES.get(finding, Status(finding))


def format_counts(summary: Summary) -> str:
    """Returns the size of a comparison, such as "3 methods, 5 seeds, 10,000 test examples"."""
    counts = {
        "method": len(summary["methods"]),
        "seed": len(summary["seeds"]),
        "test example": summary["test_examples"],
    }
    return ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count)


def format_terminal_report(summary: Summary) -> str:
    """Returns the title, a table of the methods, the verdict and the notes."""
    paragraphs = [textwrap.fill(text, 100, break_on_hyphens=False) for text in summary["verdict"] + summary["notes"]]
    table = [_format_table(summary)] if summary["measures"] else []
    return "\n\n".join([f"{summary['title']}: {format_counts(summary)}", *table, *paragraphs])


def create_csv_rows(summary: Summary) -> list[list[Any]]:
    """Returns the header of summary.csv, and a row for each method and metric."""
    csv_rows: list[list[Any]] = [["entry", "method", "seeds", "diverged", "measure", *_CSV_FIELDS, "learning_rate"]]
    for row in summary["methods"]:
        prefix = [row["entry"], row["method"], len(summary["seeds"]), len(row["diverged_seeds"])]
        timings = {key: {"mean": row[key]} for key in ("images_per_second", "train_seconds")}
        for name, stats in (row["measures"] | timings).items():
            csv_rows.append([*prefix, name, *map(stats.get, _CSV_FIELDS), row["learning_rate"]])
    return csv_rows


def create_prediction_rows(analysis: Analysis) -> list[list[Any]]:
    """Returns test_predictions.csv: each example's label, and each method's prediction with the first seed."""
    class_names = np.array(analysis.comparison.class_names, object)
    methods = [(results.method, results.first_values) for results in analysis.methods if results.first_values]
    columns = [["example", *analysis.comparison.example_names], ["label", *class_names[methods[0][1].label]]]
    for method, values in methods:
        columns += [
            [method, *class_names[values.predicted]],
            [f"{method} probability", *values.confidence.round(6).tolist()],
        ]
    return list(map(list, zip(*columns, strict=True)))


def _format_table(summary: Summary) -> str:
    rows, metric = summary["methods"], METRICS[summary["metric"]]
    metric_stats = [row["measures"][metric.name] for row in rows]
    rates = [_pad_column("rate", [f"{row['learning_rate']:g}" for row in rows])] if summary["tuned"] else []
    columns = [
        _pad_column("method", [row["method"] for row in rows], "<"),
        *rates,
        _pad_column(metric.name.replace("_", " "), [format_value(metric, stats["mean"]) for stats in metric_stats]),
        _pad_column("change", [format_difference(metric, stats["difference"]) for stats in metric_stats]),
        _pad_column("95% interval", [format_interval(metric, stats) for stats in metric_stats]),
        _pad_column("", [get_status(summary, row, metric.name).text for row in rows], "<"),
        *(
            _pad_column(header, [format_value(METRICS[name], row["measures"][name]["mean"]) for row in rows])
            for name, header in _EXTRA_COLUMNS.items()
            if name in summary["measures"]
        ),
    ]
    return "\n".join("  ".join(cells) for cells in zip(*columns, strict=True))


def _pad_column(header: str, cells: list[str], alignment: str = ">") -> list[str]:
    width = max(map(len, [header, *cells]))
    return [f"{text:{alignment}{width}}" for text in (header, *cells)]
