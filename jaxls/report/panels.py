"""Collects the data of the page's per-method figures: learning curves, reliability, soft labels and features."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxls.comparison.method_results import MethodResults, ReliabilityBins
from jaxls.comparison.projection import project_features
from jaxls.comparison.results import Run, SoftLabels, average_histories
from jaxls.evaluation.class_results import compute_recalls
from jaxls.evaluation.metrics import LogitsKind
from jaxls.report import charts
from jaxls.report.classes import count_confusions, find_most_confused
from jaxls.report.page_figures import CurveLimits

_MAX_SOFT_LABEL_CLASSES = 10
_MAX_RECALL_CLASSES = 30
_MAX_CURVE_POINTS = 100
_MIN_PROJECTED_EXAMPLES = 3  # of one class
_REFERENCE_EPSILON = 0.1


class MatrixKind(enum.StrEnum):
    """The structure of a soft-label matrix. Values are captions."""

    ONE_HOT = "One-hot"
    UNIFORM = "Uniform"
    BY_CLASS = "By class"


class MatrixPanel(NamedTuple):
    """A (C, C) soft-label matrix, and the methods that end with it. A reference matrix has no methods."""

    kind: MatrixKind
    matrix: np.ndarray
    methods: list[str]


class MethodPanel(NamedTuple):
    """One method's data. Its history and reliability cover all finished runs, and the rest only the first."""

    method: str
    history: charts.History
    reliability: Mapping[LogitsKind, ReliabilityBins]
    soft_labels: SoftLabels
    projection: list[np.ndarray]  # each projected class's (M, 2) points; empty without stored features
    confusions: np.ndarray  # (C, C) counts, for the classes of the soft labels


class ClassRecalls(NamedTuple):
    name: str
    example_count: int
    by_entry: dict[str, float]  # means over the finished seeds


class Panels(NamedTuple):
    """The data of all methods that have a finished run."""

    methods: list[MethodPanel]
    baseline_history: charts.History
    curve_styles: charts.CurveStyles
    curve_limits: CurveLimits
    matrices: list[MatrixPanel]
    soft_label_class_names: list[str]
    projected_class_names: list[str]


def collect_panels(
    methods: Sequence[MethodResults], class_names: Sequence[str], *, has_features: bool
) -> Panels | None:
    """Returns the data to draw for `methods`, whose first is the baseline, or `None` if every run diverged."""
    finished = [results for results in methods if results.finished_runs]
    if not finished:
        return None
    soft_label_classes, projected_classes = _select_classes(finished[0].finished_runs[0], len(class_names))
    panels = [
        MethodPanel(
            method=results.method,
            history=_subsample_history(average_histories([run.history for run in results.finished_runs])),
            reliability=results.reliability,
            soft_labels=results.finished_runs[0].read_soft_labels(soft_label_classes),
            projection=_read_projection(results.finished_runs[0], projected_classes) if has_features else [],
            confusions=count_confusions(results.first_values.label, results.first_values.predicted, soft_label_classes),
        )
        for results in finished
        if results.first_values
    ]
    records = [record for panel in panels for record in panel.history]
    split = charts.get_held_out_split(records)
    return Panels(
        methods=panels,
        baseline_history=panels[0].history if finished[0] is methods[0] else [],
        curve_styles=charts.get_curve_styles(split),
        curve_limits=CurveLimits(
            loss=_compute_limits(records, ("train_loss", "train_nll", f"{split}_nll"), include=0),
            accuracy=_compute_limits(records, ("train_accuracy", f"{split}_accuracy"), include=1),
        ),
        matrices=_group_matrices(panels, len(soft_label_classes), len(class_names)),
        soft_label_class_names=[class_names[index] for index in soft_label_classes],
        projected_class_names=[class_names[index] for index in projected_classes],
    )


def collect_recalls(methods: Sequence[MethodResults], class_names: Sequence[str]) -> list[ClassRecalls]:
    """Returns the recalls of the classes that the first finished method finds hardest, the lowest first."""
    finished = [results for results in methods if results.first_values]
    if not finished or not (values := finished[0].first_values):
        return []
    counts = np.bincount(values.label, minlength=len(class_names))
    recalls = {
        results.entry: compute_recalls(
            values._replace(correct=results.correct_counts / len(results.finished_runs)), len(counts)
        )
        for results in finished
    }
    order = np.argsort(recalls[finished[0].entry], kind="stable")[: min(np.count_nonzero(counts), _MAX_RECALL_CLASSES)]
    return [
        ClassRecalls(class_names[index], counts[index], {entry: each[index] for entry, each in recalls.items()})
        for index in order
    ]


def _select_classes(run: Run, num_classes: int) -> tuple[list[int], list[int]]:
    """Returns the indices of the classes whose soft labels are shown, and of those whose features are projected."""
    predictions = run.read_predictions()
    labels, predicted = predictions["test_labels"], predictions["test_logits"].argmax(-1)
    soft_label_classes = list(range(num_classes))
    if num_classes > _MAX_SOFT_LABEL_CLASSES:
        soft_label_classes = find_most_confused(labels, predicted, soft_label_classes, _MAX_SOFT_LABEL_CLASSES)
    feature_counts = np.bincount(predictions.get("feature_labels", np.zeros(0, int)))
    candidates = np.flatnonzero(feature_counts >= _MIN_PROJECTED_EXAMPLES).tolist()
    if len(candidates) < 2:
        return soft_label_classes, []
    return soft_label_classes, find_most_confused(labels, predicted, candidates, len(charts.CLASS_COLORS))


def _read_projection(run: Run, class_indices: Sequence[int]) -> list[np.ndarray]:
    if not class_indices or "features" not in (predictions := run.read_predictions()):
        return []
    return project_features(predictions["features"], predictions["feature_labels"], class_indices)


def _subsample_history(history: charts.History) -> charts.History:
    return [history[round(index)] for index in np.linspace(0, len(history) - 1, min(len(history), _MAX_CURVE_POINTS))]


def _compute_limits(records: charts.History, keys: Sequence[str], include: float) -> tuple[float, float]:
    """Returns axis limits, with a margin, around `include` and the finite values of `keys`."""
    values = np.ma.masked_invalid([include, *(record[key] for record in records for key in keys if key in record)])
    margin = 0.04 * (values.max() - values.min()) or 0.01
    return values.min() - margin, values.max() + margin


def _group_matrices(panels: Sequence[MethodPanel], size: int, num_classes: int) -> list[MatrixPanel]:
    """Returns each distinct final matrix once. A one-hot and a uniform matrix are always included, for reference."""
    one_hot = np.eye(size)
    groups = [MatrixPanel(MatrixKind.ONE_HOT, one_hot, [])]
    for panel in panels:
        if (matrix := panel.soft_labels.final) is None:
            continue
        group = next((each for each in groups if np.allclose(each.matrix, matrix, atol=1e-6)), None)
        if group is None:
            is_uniform = np.ptp(matrix[one_hot == 0]) < 1e-6 and np.ptp(np.diagonal(matrix)) < 1e-6
            groups.append(group := MatrixPanel(MatrixKind.UNIFORM if is_uniform else MatrixKind.BY_CLASS, matrix, []))
        group.methods.append(panel.method)
    if all(group.kind != MatrixKind.UNIFORM for group in groups):
        uniform = (1 - _REFERENCE_EPSILON) * one_hot + _REFERENCE_EPSILON / num_classes
        groups.append(MatrixPanel(MatrixKind.UNIFORM, uniform, []))
    # One matrix of each kind comes first, so that the page's first row contrasts the three.
    by_kind = [[group for group in groups if group.kind == kind] for kind in MatrixKind]
    return [group for each in by_kind for group in each[:1]] + [group for each in by_kind[::-1] for group in each[1:]]
