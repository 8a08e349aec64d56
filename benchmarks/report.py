"""Renders the benchmark results as one self-contained HTML page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxls.report.charts import Bar
from jaxls.report.page import render_page


def render_report(results: Mapping[str, Any]) -> str:
    """Returns the HTML for `results`, the content of results.json."""
    context = {"machine": results["machine"], "benchmarks": results["races"], "create_bars": _create_bars}
    return render_page("report.html.jinja", context, Path(__file__).parent)


def _create_bars(benchmark: Mapping[str, Any]) -> list[Bar]:
    key = "seconds" if benchmark.get("unit") == "seconds" else "examples_per_second"
    return [
        Bar(row[key], row["name"] == benchmark["baseline"], row.get("slowest"), row.get("fastest"))
        for row in benchmark["rows"]
    ]
