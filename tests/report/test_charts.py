import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxls.comparison.method_results import ReliabilityBins
from jaxls.evaluation.metrics import METRICS
from jaxls.report import charts


def test_draw_differences_of_fractions_plots_percentage_points():
    def create_row(**stats):
        return {"diverged_seeds": [], "measures": {"error": stats}}

    rows = [
        create_row(difference=None, low=None, high=None, finding=None),
        create_row(difference=-0.02, low=-0.03, high=-0.01, finding="better"),
    ]
    axes = Figure().subplots()
    charts.draw_differences(axes, {"methods": rows}, METRICS["error"])
    interval, point, _ = axes.lines
    np.testing.assert_allclose(interval.get_xydata(), [[-3, 1], [-1, 1]])
    np.testing.assert_allclose(point.get_xydata(), [[-2, 1]])
    assert point.get_color() == charts.COLORS["better"]


def test_draw_reliability_with_empty_bin_plots_means_of_the_others():
    bins = ReliabilityBins(np.array([0, 10, 20]), np.array([0, 5, 18]), np.array([0, 4, 19]))
    axes = Figure().subplots()
    charts.draw_reliability(axes, {"raw": bins})
    np.testing.assert_allclose(axes.lines[1].get_xydata(), [[0.5, 0.4], [0.9, 0.95]])


def test_draw_soft_labels_with_negative_probability_uses_another_color():
    axes = Figure().subplots()
    image = charts.draw_soft_labels(axes, np.array([[1.1, -0.1], [0.1, 0.9]]), ["a", "b"], max_probability=0.1)
    assert [text.get_text() for text in axes.texts] == ["110", "-10.0", "10.0", "90.0"]
    assert image.to_rgba(-0.1)[:3] != pytest.approx(image.to_rgba(0.1)[:3])
