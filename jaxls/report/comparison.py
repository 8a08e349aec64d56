"""Writes a comparison's report."""

from etils import epath

from jaxls import files
from jaxls.comparison.formatting import format_difference, format_interval, format_value
from jaxls.comparison.summary import Analysis
from jaxls.evaluation.metrics import METRICS
from jaxls.report import tables
from jaxls.report.charts import Bar
from jaxls.report.page import render_page
from jaxls.report.panels import collect_panels, collect_recalls
from jaxls.report.pictures import PRIMARY_METRICS


def write_report(directory: epath.Path, analysis: Analysis) -> str:
    """Writes summary.json, the CSV files and report.html, and returns the table and the verdict for the terminal."""
    comparison, methods, summary = analysis
    directory.mkdir(parents=True, exist_ok=True)
    files.write_json(directory / "summary.json", summary)
    files.write_csv(directory / "summary.csv", tables.create_csv_rows(summary))
    if comparison.example_names and summary["measures"]:
        files.write_csv(directory / "test_predictions.csv", tables.create_prediction_rows(analysis))
    context = {
        "summary": summary,
        "metrics": [METRICS[name] for name in summary["measures"]],
        "primary_metric_names": {*PRIMARY_METRICS, comparison.metric},
        "panels": collect_panels(methods, comparison.class_names, has_features=comparison.has_learned_features),
        "recalls": collect_recalls(methods, comparison.class_names),
        "throughput_bars": [Bar(row["images_per_second"], index == 0) for index, row in enumerate(summary["methods"])],
        "get_status": tables.get_status,
        "format_counts": tables.format_counts,
        "format_value": format_value,
        "format_difference": format_difference,
        "format_interval": format_interval,
    }
    html = render_page("comparison.html.jinja", context)
    # A class name comes from a directory name, which need not be valid Unicode.
    files.write_bytes(directory / "report.html", html.encode("utf-8", "replace"))
    return tables.format_terminal_report(summary)
