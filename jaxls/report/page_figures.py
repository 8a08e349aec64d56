"""Figures for the HTML pages, which supply their titles, legends and row labels. Sizes are in CSS pixels.

Margins and label positions are fixed, because automatic layout is slow and a page can have over 100 figures.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxls.comparison.method_results import ReliabilityBins
from jaxls.comparison.results import MethodSummary, Summary
from jaxls.evaluation.metrics import LogitsKind, Metric
from jaxls.report import charts

ROW_HEIGHT = 32
_MAX_LABEL_LENGTH = 13
_MAX_WIDE_LABEL_LENGTH = 8
_POINTS_PER_INCH = 72  # an SVG unit is a point in Matplotlib and a pixel in the page
_MAX_SOFT_LABEL_PROBABILITY = 0.1
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class CurveLimits(NamedTuple):
    """The y-axis limits that the learning curves of all methods share."""

    loss: tuple[float, float]
    accuracy: tuple[float, float]


def create_differences_figure(summary: Summary, metric: Metric) -> Figure:
    """Returns the differences in `metric`, with `ROW_HEIGHT` for each method and for the x-axis."""
    figure, axes = _create_row_figure(len(summary["methods"]))
    charts.draw_differences(axes, summary, metric)
    return figure


def create_bar_figure(bars: Sequence[charts.Bar]) -> Figure:
    """Returns a bar chart, with `ROW_HEIGHT` for each bar and for the x-axis."""
    figure, axes = _create_row_figure(len(bars))
    charts.draw_bars(axes, bars)
    return figure


def create_curves_figure(history: charts.History, baseline: charts.History, limits: CurveLimits) -> Figure:
    """Returns one method's learning curves, over those of the baseline."""
    figure = _create_figure(350, 180)
    loss_axes, accuracy_axes = _add_axes(figure, 28, 32, 135, 128), _add_axes(figure, 206, 32, 135, 128)
    charts.draw_learning_curves(loss_axes, accuracy_axes, history, baseline)
    loss_axes.set_ylim(limits.loss)
    accuracy_axes.set_ylim(limits.accuracy)
    return figure


def create_reliability_figure(reliability: Mapping[LogitsKind, ReliabilityBins]) -> Figure:
    """Returns one method's reliability diagram."""
    figure = _create_figure(250, 230)
    charts.draw_reliability(_add_axes(figure, 50, 32, 190, 190), reliability)
    return figure


def create_soft_labels_figure(matrix: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Returns a heat map of the (C, C) `matrix`, on a color scale that is the same for every method."""
    figure = _create_figure(350, 335)
    labels = format_class_labels(class_names)
    charts.draw_soft_labels(_add_axes(figure, 85, 70, 265, 265), matrix, labels, _MAX_SOFT_LABEL_PROBABILITY)
    return figure


def create_confusions_figure(counts: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Returns the (C, C) confusion matrix `counts`."""
    figure = _create_figure(350, 335)
    charts.draw_confusions(_add_axes(figure, 85, 70, 265, 265), counts, format_class_labels(class_names))
    return figure


def create_tuning_figure(row: MethodSummary, metric: Metric) -> Figure:
    """Returns one method's validation `metric` against its learning rate."""
    figure = _create_figure(350, 200)
    charts.draw_tuning(_add_axes(figure, 45, 32, 285, 160), row, metric)
    return figure


def create_soft_labels_thumbnail(matrix: np.ndarray) -> Figure:
    """Returns the heat map of `create_soft_labels_figure` without any text."""
    figure = _create_figure(120, 120)
    charts.draw_soft_labels(_add_axes(figure, 0, 0, 120, 120), matrix, (), _MAX_SOFT_LABEL_PROBABILITY)
    return figure


def create_projection_figure(points_by_class: Sequence[np.ndarray]) -> Figure:
    """Returns a scatter plot of each class's (M, 2) projected features."""
    figure = _create_figure(250, 250)
    charts.draw_projection(_add_axes(figure, 0, 0, 250, 250), points_by_class)
    return figure


def format_class_labels(class_names: Sequence[str]) -> list[str]:
    """Returns tick labels that are valid in SVG and fit the margin of a heat map."""
    labels = []
    for name in class_names:
        has_wide_characters = any(unicodedata.east_asian_width(character) in ("W", "F") for character in name)
        max_length = _MAX_WIDE_LABEL_LENGTH if has_wide_characters else _MAX_LABEL_LENGTH
        labels.append(charts.truncate_label(_INVALID_XML_CHARACTERS.sub("?", name), max_length))
    return labels


def _create_row_figure(row_count: int) -> tuple[Figure, Axes]:
    figure = _create_figure(380, ROW_HEIGHT * (row_count + 1))
    return figure, _add_axes(figure, 10, ROW_HEIGHT, 360, ROW_HEIGHT * row_count)


def _create_figure(width: int, height: int) -> Figure:
    return Figure(figsize=(width / _POINTS_PER_INCH, height / _POINTS_PER_INCH), dpi=_POINTS_PER_INCH, frameon=False)


def _add_axes(figure: Figure, left: int, bottom: int, width: int, height: int) -> Axes:
    x_size, y_size = figure.bbox.size
    axes = figure.add_axes((left / x_size, bottom / y_size, width / x_size, height / y_size), frameon=False)
    axes.xaxis.set_label_coords(0.5, -18 / height)
    axes.yaxis.set_label_coords(-36 / width, 0.5)
    return axes
