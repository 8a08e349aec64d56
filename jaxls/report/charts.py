"""Draws each kind of chart on Matplotlib axes. The PNG files and the HTML pages share these functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm, LinearSegmentedColormap, to_rgba
from matplotlib.image import AxesImage
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from jaxls.comparison.method_results import ReliabilityBins
from jaxls.comparison.results import MethodSummary, Summary
from jaxls.evaluation.metrics import LogitsKind, Metric
from jaxls.report.tables import get_status

type History = Sequence[Mapping[str, Any]]  # a record for each epoch, as in metrics.jsonl

# In a page, each color becomes the CSS variable of its name, which page.css overrides in dark mode.
COLORS = {
    "text": "#1d2430",
    "muted": "#667085",
    "grid": "#e5e3de",
    "primary": "#2563c9",
    "secondary": "#d9770b",
    "tertiary": "#0f9488",
    "better": "#0b7a5c",
    "worse": "#c2410c",
}
CLASS_COLORS = ("primary", "secondary", "tertiary")
_VALIDATION_KEYS = {
    "error": "validation_accuracy",
    "balanced_error": "validation_balanced_accuracy",
    "nll_scaled": "validation_nll",
}
_MAX_RATE_TICKS = 5
_MAX_MARKED_EPOCHS = 3
_MIN_BIN_FRACTION = 0.002
_MIN_LABELED_PROBABILITY = 0.0005
# Translucent, so that the cells' text is legible on a light or a dark background.
_SOFT_LABEL_COLORMAP = LinearSegmentedColormap.from_list(
    "soft_labels",
    [
        (position, to_rgba(COLORS[color], alpha))
        for position, color, alpha in (
            (0, "worse", 0.7),
            (0.499, "worse", 0.04),
            (0.5, "primary", 0.04),
            (1, "primary", 0.7),
        )
    ],
    bad=to_rgba(COLORS["muted"], 0.2),
)


class LineStyle(NamedTuple):
    """A line's appearance, and its entry in a legend."""

    label: str
    color: str  # a key of COLORS
    linestyle: str = "solid"  # valid in both Matplotlib and CSS


class CurveStyles(NamedTuple):
    """The lines of the learning curves."""

    train_loss: LineStyle
    train: LineStyle
    held_out: LineStyle
    baseline: LineStyle


class Bar(NamedTuple):
    """A row of a bar chart. `None` omits the bar or its error bar."""

    value: float | None
    is_baseline: bool
    low: float | None = None
    high: float | None = None


RELIABILITY_STYLES: dict[LogitsKind, LineStyle] = {
    "raw": LineStyle("as trained", "primary"),
    "scaled": LineStyle("after temperature scaling", "secondary"),
}


def get_held_out_split(history: History) -> str:
    """Returns the name of the split that was evaluated after each epoch."""
    return "validation" if history and "validation_nll" in history[0] else "test"


def get_curve_styles(split: str) -> CurveStyles:
    """Returns the styles of the learning curves, whose held-out split has the name `split`."""
    return CurveStyles(
        train_loss=LineStyle("train, the method's loss", "primary", "dashed"),
        train=LineStyle("train, one-hot", "primary"),
        held_out=LineStyle(f"{split}, one-hot", "secondary"),
        baseline=LineStyle(f"{split}, the baseline", "muted"),
    )


def draw_learning_curves(loss_axes: Axes, accuracy_axes: Axes, history: History, baseline: History = ()) -> None:
    """Draws loss and accuracy by epoch, and behind them the held-out curves of `baseline`."""
    split = get_held_out_split(history)
    styles = get_curve_styles(split)
    _draw_curve(loss_axes, history, "train_loss", styles.train_loss)
    for axes, name, title in ((loss_axes, "nll", "Loss"), (accuracy_axes, "accuracy", "Accuracy")):
        _draw_curve(axes, baseline, f"{split}_{name}", styles.baseline)
        _draw_curve(axes, history, f"train_{name}", styles.train)
        _draw_curve(axes, history, f"{split}_{name}", styles.held_out)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.grid(axis="y", color=COLORS["grid"])
    accuracy_axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:zg}%")


def draw_reliability(axes: Axes, reliability: Mapping[LogitsKind, ReliabilityBins]) -> None:
    """Draws accuracy against confidence, with a marker for each bin whose size grows with the bin's count."""
    axes.plot([0, 1], [0, 1], color=COLORS["muted"], linestyle="dashed", linewidth=1)
    for kind, style in RELIABILITY_STYLES.items():
        if bins := reliability.get(kind):
            is_shown = bins.counts > _MIN_BIN_FRACTION * bins.counts.sum()
            counts = bins.counts[is_shown]
            confidence, accuracy = bins.confidence_sums[is_shown] / counts, bins.correct_counts[is_shown] / counts
            axes.plot(confidence, accuracy, color=COLORS[style.color])
            for x, y, diameter in zip(confidence, accuracy, 3 + 14 * np.sqrt(counts / counts.sum()), strict=True):
                axes.plot(x, y, "o", color=COLORS[style.color], markersize=diameter, markeredgewidth=0)
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xlabel="confidence", ylabel="accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(np.linspace(0, 1, 5))
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color=COLORS["grid"])


def draw_soft_labels(axes: Axes, matrix: np.ndarray, class_names: Sequence[str], max_probability: float) -> AxesImage:
    """Draws a heat map of soft labels. The diagonal is gray, because it would dominate the color scale.

    Args:
        axes: The axes to draw on.
        matrix: The (C, C) probabilities, with a row for each true class. Negative ones have another color.
        class_names: The C tick labels. If it is empty, the ticks and the cells' percentages are omitted.
        max_probability: The probability at which the color saturates. The scale is finer near zero.

    Returns:
        The image, for a color bar.
    """
    norm = AsinhNorm(max_probability / 10, -max_probability, max_probability)
    off_diagonal = np.ma.masked_array(matrix, np.eye(len(matrix), dtype=bool))
    image = axes.imshow(off_diagonal, _SOFT_LABEL_COLORMAP, norm, interpolation="none")
    if not class_names:
        axes.set_axis_off()
        return image
    _set_class_ticks(axes, class_names)
    for (row, column), probability in np.ndenumerate(matrix):
        if abs(probability) >= _MIN_LABELED_PROBABILITY:
            text = f"{100 * probability:.{0 if abs(probability) >= 0.9995 else 1}f}"
            axes.text(column, row, text, ha="center", va="center", size=8.5, color=COLORS["text"], in_layout=False)
    return image


def draw_confusions(axes: Axes, counts: np.ndarray, class_names: Sequence[str]) -> None:
    """Draws the (C, C) confusion matrix `counts`, with a row for each true class. The diagonal is gray."""
    errors = np.ma.masked_array(counts, np.eye(len(counts), dtype=bool))
    limit = errors.filled(0).max(initial=1)
    axes.imshow(errors, _SOFT_LABEL_COLORMAP, vmin=-limit, vmax=limit, interpolation="none")
    _set_class_ticks(axes, class_names)
    for row, column in np.argwhere(counts).tolist():
        text = str(counts[row, column])
        axes.text(column, row, text, ha="center", va="center", size=8.5, color=COLORS["text"], in_layout=False)


def draw_tuning(axes: Axes, row: MethodSummary, metric: Metric) -> None:
    """Draws the validation metric against the learning rate, with a line for each strength. The choice is circled."""
    key = _VALIDATION_KEYS[metric.name]
    curves: dict[str, dict[float, float]] = {}
    for candidate in row["candidates"]:
        if (value := candidate[key]) is not None:
            point = {candidate["learning_rate"]: 1 - value if metric.higher_is_better else value}
            curves.setdefault(candidate["method"], {}).update(point)
    for method, curve in curves.items():
        color = COLORS["primary" if method == row["method"] else "muted"]
        axes.plot(np.log10(list(curve)), list(curve.values()), "o-", color=color, markersize=4, linewidth=1.2)
    if (value := curves.get(row["method"], {}).get(row["learning_rate"])) is not None:
        axes.plot(
            np.log10(row["learning_rate"]), value, "o", color=COLORS["secondary"], markersize=11, fillstyle="none"
        )
    rates = sorted({candidate["learning_rate"] for candidate in row["candidates"]})
    rates = rates[:: math.ceil(len(rates) / _MAX_RATE_TICKS)]
    axes.set_xticks(np.log10(rates), [f"{rate:g}" for rate in rates])
    axes.set(xlabel="learning rate")
    axes.margins(0.08)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:zg}%" if metric.is_fraction else f"{value:zg}")
    axes.grid(axis="y", color=COLORS["grid"])


def draw_projection(axes: Axes, points_by_class: Sequence[np.ndarray]) -> None:
    """Draws a scatter plot of up to three classes, each with (M, 2) points in [-1, 1]."""
    for points, color in zip(points_by_class, CLASS_COLORS, strict=False):
        axes.plot(*points.T, "o", color=COLORS[color], alpha=0.6, markersize=5.5, markeredgewidth=0)
    axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))
    axes.set_axis_off()


def draw_differences(axes: Axes, summary: Summary, metric: Metric) -> None:
    """Draws a row for each method, with its difference from the baseline and the confidence interval."""
    scale = 100 if metric.is_fraction else 1
    for index, row in enumerate(summary["methods"]):
        stats, color = row["measures"][metric.name], COLORS[get_status(summary, row, metric.name).color]
        if stats["low"] is not None:
            axes.plot([scale * stats["low"], scale * stats["high"]], [index, index], color=color)
        if stats["difference"] is not None:
            axes.plot(scale * stats["difference"], index, "o", color=color)
    _format_row_axes(axes, len(summary["methods"]))


def draw_bars(axes: Axes, bars: Sequence[Bar]) -> None:
    """Draws a horizontal bar in each row, the baseline's in gray."""
    for index, bar in enumerate(bars):
        if bar.value is not None:
            axes.barh(index, bar.value, 0.55, color=COLORS["muted" if bar.is_baseline else "primary"], alpha=0.6)
        if bar.low is not None and bar.high is not None:
            axes.plot([bar.low, bar.high], [index, index], color=COLORS["text"], linewidth=1.2)
    _format_row_axes(axes, len(bars))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _set_class_ticks(axes: Axes, class_names: Sequence[str]) -> None:
    indices = range(len(class_names))
    axes.set_xticks(indices, class_names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(indices, class_names, parse_math=False)


def _draw_curve(axes: Axes, history: History, key: str, style: LineStyle) -> None:
    if values := {record["epoch"]: record[key] for record in history if record.get(key) is not None}:
        marker = "o" if len(values) <= _MAX_MARKED_EPOCHS else ""
        (line,) = axes.plot(list(values), list(values.values()), marker=marker, markersize=3)
        line.set(label=style.label, color=COLORS[style.color], linestyle=style.linestyle)


def _format_row_axes(axes: Axes, row_count: int) -> None:
    axes.axvline(0, color=COLORS["muted"], linewidth=1, zorder=1)
    axes.set(ylim=(row_count - 0.5, -0.5), yticks=[], axisbelow=True)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:z,g}")
    axes.grid(axis="x", color=COLORS["grid"])
    axes.spines[["left", "top", "right"]].set_visible(False)


def truncate_label(text: str, max_length: int) -> str:
    """Returns `text` with at most `max_length` characters, ending in an ellipsis if it was cut."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
