"""Figures for image files: a run's learning curves and soft labels, and a comparison's differences."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from etils import epath
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxls import files
from jaxls.comparison.formatting import format_value
from jaxls.comparison.results import Summary
from jaxls.evaluation.metrics import METRICS
from jaxls.report import charts
from jaxls.report.classes import count_confusions, find_most_confused, find_most_similar
from jaxls.report.tables import format_counts, get_status

if TYPE_CHECKING:
    from jaxls.storage.workdir import Workdir  # imports JAX, which `differences_figure` does not need

PRIMARY_METRICS = ("error", "ece", "ece_scaled")
_MAX_CLASSES = 20
_MAX_LABEL_LENGTH = 32
_MAX_TITLE_LENGTH = 60


def write_run_figures(workdir: Workdir) -> None:
    """Writes curves.png, confusions.png and soft_labels.png for a complete run, unless they exist."""
    if (history := workdir.read_history()) and not workdir.curves_figure.exists():
        _write_png(workdir.curves_figure, create_curves_figure(history))
    if not workdir.confusions_figure.exists() and (predictions := workdir.read_predictions()):
        labels, predicted = predictions["test_labels"], predictions["test_logits"].argmax(1)
        figure = create_confusions_figure(labels, predicted, workdir.read_description().class_names)
        _write_png(workdir.confusions_figure, figure)
    if workdir.soft_labels.exists() and not workdir.soft_labels_figure.exists():
        figure = create_soft_labels_figure(files.map_array(workdir.soft_labels), workdir.read_description().class_names)
        _write_png(workdir.soft_labels_figure, figure)


def create_curves_figure(history: charts.History) -> Figure:
    """Returns a figure of loss and accuracy by epoch, from the records of metrics.jsonl."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    charts.draw_learning_curves(loss_axes, accuracy_axes, history)
    figure.legend(handles=loss_axes.lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def create_confusions_figure(labels: np.ndarray, predicted: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Returns the confusion matrix of (N,) `labels` and `predicted` classes, for at most 20 classes."""
    title, class_indices = "Test examples", list(range(len(class_names)))
    if len(class_names) > _MAX_CLASSES:
        title += f"\nthe {_MAX_CLASSES} most confused of {len(class_names):,} classes"
        class_indices = find_most_confused(labels, predicted, class_indices, _MAX_CLASSES)
    figure, tick_labels = _create_matrix_figure(class_names, class_indices)
    axes = figure.add_subplot(title=title, xlabel="predicted class", ylabel="true class")
    charts.draw_confusions(axes, count_confusions(labels, predicted, class_indices), tick_labels)
    return figure


def create_soft_labels_figure(matrix: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Returns a heat map of the (K, K) soft labels in `matrix`, for at most 20 classes."""
    title, class_indices = "Soft labels at the end of the run (%)", list(range(len(class_names)))
    if len(class_names) > _MAX_CLASSES:
        title += f"\nthe {_MAX_CLASSES} most similar of {len(class_names):,} classes"
        class_indices = find_most_similar(matrix, _MAX_CLASSES)
    matrix = matrix[np.ix_(class_indices, class_indices)]
    figure, labels = _create_matrix_figure(class_names, class_indices)
    axes = figure.add_subplot(title=title, xlabel="class that receives the probability", ylabel="true class")
    off_diagonal = matrix[~np.eye(len(matrix), dtype=bool)]
    max_probability = np.abs(off_diagonal).max(initial=0.01)
    image = charts.draw_soft_labels(axes, matrix, labels, max_probability)
    colorbar = figure.colorbar(
        image, shrink=0.7, ticks=MaxNLocator(5), format=PercentFormatter(1), label="probability of another class"
    )
    colorbar.ax.set_ylim(off_diagonal.min(initial=0), max_probability)
    colorbar.minorticks_off()
    return figure


def differences_figure(summary: Summary) -> Figure:
    """Returns a figure of the differences in error and calibration, from the content of summary.json."""
    metrics = [METRICS[name] for name in PRIMARY_METRICS if name in summary["measures"]]
    rows = summary["methods"]
    figure = Figure(figsize=(2.5 + 2.8 * len(metrics), 1.5 + 0.32 * len(rows)), layout="constrained")
    title = _format_label(summary["title"], fallback="Comparison", max_length=_MAX_TITLE_LENGTH)
    figure.suptitle(f"{title}: {format_counts(summary)}", parse_math=False)
    figure.supxlabel("points of difference from the baseline, with 95% intervals; lower is better", fontsize=9)
    labels = [
        _format_label(row["method"], fallback=f"method {index + 1}") + (" (diverged)" if row["diverged_seeds"] else "")
        for index, row in enumerate(rows)
    ]
    for column, metric in enumerate(metrics):
        axes = figure.add_subplot(1, len(metrics), column + 1)
        charts.draw_differences(axes, summary, metric)
        for index, row in enumerate(rows):
            mean = format_value(metric, row["measures"][metric.name]["mean"])
            color = charts.COLORS[get_status(summary, row, metric.name).color]
            axes.text(1.02, index, mean, transform=axes.get_yaxis_transform(), va="center", fontsize=9, color=color)
        axes.set_title(metric.title, fontsize=10)
        axes.set_yticks(range(len(rows)), [""] * len(rows) if column else labels, parse_math=False)
        axes.tick_params(left=False, labelsize=9)
        axes.grid(axis="y", color=charts.COLORS["grid"])
    return figure


def _create_matrix_figure(class_names: Sequence[str], class_indices: Sequence[int]) -> tuple[Figure, list[str]]:
    """Returns an empty figure that fits a row and a column for each of `class_indices`, and their labels."""
    labels = [_format_label(class_names[index], fallback=f"class {index}") for index in class_indices]
    height = 3 + 0.4 * len(labels) + 0.05 * max(map(len, labels))
    return Figure(figsize=(height + 1, height), layout="constrained"), labels


def _format_label(text: str, fallback: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Returns `text` truncated, or `fallback` if Matplotlib's font lacks a glyph for it."""
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    if any(ord(character) not in glyphs for character in text):
        return fallback
    return charts.truncate_label(text, max_length)


def _write_png(path: epath.Path, figure: Figure) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    files.write_bytes(path, buffer.getvalue())
