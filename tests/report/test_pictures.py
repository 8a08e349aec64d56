import io
import json
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from jaxls.comparison.summary import analyze_comparison
from jaxls.report.comparison import write_report
from jaxls.report.pictures import create_curves_figure, create_soft_labels_figure, differences_figure

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def get_row_labels(figure):
    figure.savefig(io.BytesIO())
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


@pytest.mark.parametrize("split", ["validation", "test"])
def test_curves_figure_plots_train_and_held_out_split(make_comparison, split):
    (run,) = make_comparison({"ols": (3, 1)}, num_seeds=1, has_validation=split == "validation").entries["ols"]
    for axes, keys in zip(
        create_curves_figure(run.history).axes,
        (["train_loss", "train_nll", f"{split}_nll"], ["train_accuracy", f"{split}_accuracy"]),
        strict=True,
    ):
        assert [list(line.get_ydata()) for line in axes.lines] == [[each[key] for each in run.history] for key in keys]


def test_soft_labels_figure_with_missing_glyphs_shows_class_index():
    figure = create_soft_labels_figure(np.eye(4), ["$x^$", "猫", "a" * 300, "caf\udce9"])
    assert get_row_labels(figure) == ["$x^$", "class 1", "a" * 31 + "…", "class 3"]


def test_soft_labels_figure_with_thousand_classes_shows_most_similar():
    matrix = np.eye(1000)
    matrix[700, 900] = 0.1
    labels = get_row_labels(create_soft_labels_figure(matrix, [f"n{index}" for index in range(1000)]))
    assert (labels[:2], len(labels)) == (["n700", "n900"], 20)


def test_differences_figure_from_stored_summary_labels_each_method(make_comparison):
    methods = {"hard": (3, 1), "ols": (4, 1), "zipf": (3, 1)}
    write_report(epath.Path("."), analyze_comparison(make_comparison(methods, diverged={("zipf", 0)}, title="$x^$")))
    figure = differences_figure(json.loads(Path("summary.json").read_text()))
    assert get_row_labels(figure) == ["hard", "ols", "zipf (diverged)"]
