import csv
import json
import re
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pytest
from etils import epath

from jaxls.comparison.summary import analyze_comparison
from jaxls.report.comparison import write_report

# The margin and the logit scale of a synthetic method.
BASELINE, BETTER, WORSE, UNDERCONFIDENT = (3, 1), (4, 1), (2, 1), (3, 0.4)


class Report(NamedTuple):
    summary: dict
    terminal_text: str
    html: str


def create_report(comparison):
    """Writes the report to out/, and checks that no missing or non-finite value shows in it."""
    text = write_report(epath.Path("out"), analyze_comparison(comparison))
    summary = json.loads(Path("out/summary.json").read_text(), parse_constant=pytest.fail)
    html = Path("out/report.html").read_text(encoding="utf-8")
    assert not re.search(r"\b(nan|None|inf)\b", text + re.sub(r'"data:[^"]*"', "", html))
    return Report(summary, " ".join(text.split()), html)


@pytest.mark.figures
def test_report_with_better_method_recommends_it(make_comparison):
    comparison = make_comparison({"hard": BASELINE, "uniform,epsilon=0.1": WORSE, "ols": BETTER}, num_seeds=5)
    summary, text, html = create_report(comparison)
    assert summary["recommended"] == "ols"
    assert [row["measures"]["error"]["finding"] for row in summary["methods"]] == [None, "worse", "better"]
    errors = [[1 - run.result["test_accuracy"] for run in comparison.entries[name]] for name in ("ols", "hard")]
    with open("out/summary.csv", encoding="utf-8-sig") as file:
        (row,) = [row for row in csv.DictReader(file) if (row["method"], row["measure"]) == ("ols", "error")]
    assert float(row["difference"]) == pytest.approx((sum(errors[0]) - sum(errors[1])) / 5)
    assert "Use `ols`" in text
    assert "count the seeds only, not the finite data: Error under PGD." in text
    sections = ["Use <code>ols", "Differences", "Learning", "Reliability", "over the epochs", "Features", "--seeds"]
    assert sorted(sections, key=html.index) == sections


@pytest.mark.figures
def test_report_html_is_self_contained_and_deterministic(make_comparison):
    html = create_report(make_comparison({"hard": BASELINE, "ols": BETTER})).html
    assert not re.search(r'<script|src=|href="(?!#|data:)|url\((?!#)', html)
    ids = re.findall(r' id="([^"]+)"', html)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#(\w+)', html)) <= set(ids)
    with matplotlib.rc_context({"svg.image_inline": False, "lines.linewidth": 9}):  # as a user's matplotlibrc may
        assert create_report(make_comparison({"hard": BASELINE, "ols": BETTER})).html == html


def test_report_with_equal_error_describes_calibration(make_comparison):
    comparison = make_comparison({"hard": BASELINE, "ols": UNDERCONFIDENT}, num_seeds=5, noisy_held_out=True)
    text = create_report(comparison).terminal_text
    assert "no detectable difference in test error" in text
    assert re.search(
        r"It is worse for `ols`.*After temperature scaling.*(No detectable difference|equivalent) for `ols`", text
    )
    assert "may be as noisy" in text


def test_report_with_candidates_selects_by_validation_metrics_only(make_comparison):
    comparison = make_comparison({"hard": BASELINE, "u,e=1,2,3": {"u,e=1": BETTER, "u,e=2": BASELINE, "u,e=3": WORSE}})
    validation_metrics = {"u,e=1": (0.8, 0.1), "u,e=2": (0.9, 0.5), "u,e=3": (0.9, 0.4)}
    for run in comparison.entries["u,e=1,2,3"]:
        run.result["validation_accuracy"], run.result["validation_nll"] = validation_metrics[run.method]
    report = create_report(comparison)
    assert report.summary["methods"][1]["method"] == "u,e=3"
    assert "`u,e=3` was chosen from `u,e=1,2,3`" in report.terminal_text


@pytest.mark.parametrize(
    ("diverged_seeds", "expected_method", "expected_text"),
    [
        ({"ols": [0]}, "hard", "`ols` (1 of 4 seeds)"),
        ({"hard": [0]}, "ols", "`hard` (1 of 4 seeds)"),
        ({"hard": [0], "ols": [1]}, None, "No method matches"),
        pytest.param({"hard": range(4)}, None, "The baseline `hard` diverged", marks=pytest.mark.figures),
        ({"ols": range(4), "zipf": [2]}, None, "No other method finished"),
        (dict.fromkeys(["hard", "ols", "zipf"], range(4)), None, "Every run diverged"),
    ],
)
def test_report_with_diverged_runs_lists_and_never_recommends_them(
    make_comparison, diverged_seeds, expected_method, expected_text
):
    diverged = {(method, seed) for method, seeds in diverged_seeds.items() for seed in seeds}
    comparison = make_comparison({"hard": BASELINE, "ols": BETTER, "zipf": WORSE}, num_seeds=4, diverged=diverged)
    summary, text, _ = create_report(comparison)
    assert summary["recommended"] == expected_method
    assert expected_text in text
    assert {(row["method"], seed) for row in summary["methods"] for seed in row["diverged_seeds"]} == diverged


def test_report_with_one_seed_or_one_method_recommends_nothing(make_comparison):
    report = create_report(make_comparison({"hard": BASELINE, "ols": BETTER}, num_seeds=1, has_validation=False))
    assert report.summary["recommended"] is None
    assert "One seed cannot" in report.terminal_text
    assert create_report(make_comparison({"hard": BASELINE})).summary["recommended"] is None


@pytest.mark.parametrize(("num_classes", "num_examples"), [(2, 10), (300, 40)])
@pytest.mark.figures
def test_report_with_extreme_sizes_stays_small(make_comparison, num_classes, num_examples):
    methods = {"hard": BASELINE, "ols": BETTER}
    comparison = make_comparison(methods, num_seeds=2, num_classes=num_classes, num_examples=num_examples)
    assert len(create_report(comparison).html) < 200_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("num_epochs", [0, 1])
@pytest.mark.figures
def test_report_without_optional_outputs_omits_features(make_comparison, num_epochs):
    comparison = make_comparison({"hard": BASELINE, "ols": BETTER}, num_seeds=2)
    for run in (run for runs in comparison.entries.values() for run in runs):
        del run.history[num_epochs:], run.read_predictions()["features"], run.read_predictions()["feature_labels"]
        run.result["images_per_second"] = None
    assert "Features" not in create_report(comparison).html


@pytest.mark.filterwarnings("error")
@pytest.mark.figures
def test_report_with_markup_or_non_latin_names_keeps_them_as_text(make_comparison):
    plain_names = ["گربه", "猫", "बिल्ली", "$x^$", "_cat", "#2563c9"]
    long_name = "a class name that is too long for a tick label"
    class_names = [*plain_names, '"><b>bold', "caf\udce9", "tab\t\x01", long_name]
    fields = dict.fromkeys(("title", "flags", "hardware"), "<b>bold")
    html = create_report(
        make_comparison({"hard": BASELINE, "=<b>bold": BETTER}, class_names=class_names, **fields)
    ).html
    assert "<b>bold" not in html
    assert all(f">{name}</text>" in html for name in plain_names)
    assert long_name in html
    assert "\n'=<b>bold," in Path("out/summary.csv").read_text(encoding="utf-8")


def test_report_with_ten_thousand_classes_allocates_no_class_by_class_matrix(make_comparison):
    comparison = make_comparison({"hard": BASELINE, "ols": BETTER}, num_seeds=1, num_classes=10_000, num_examples=200)
    tracemalloc.start()
    try:
        write_report(epath.Path("."), analyze_comparison(comparison))
        assert tracemalloc.get_traced_memory()[1] < 100e6  # such a matrix takes 400 MB in float32
    finally:
        tracemalloc.stop()


def test_report_with_different_metric_settings_omits_that_metric(make_comparison):
    comparison = make_comparison({"hard": BASELINE, "ols": BETTER})
    comparison.entries["ols"][0].result["metric_settings"] = {"test_accuracy_pgd": {"attack_epsilon": 0.1}}
    assert "error_pgd" not in create_report(comparison).summary["measures"]


def test_report_with_another_metric_recommends_by_it(make_comparison):
    methods = {"hard": BASELINE, "ols": BETTER}
    report = create_report(make_comparison(methods, num_seeds=5, metric="nll_scaled"))
    assert "Use `ols`: its test calibrated NLL" in report.terminal_text


def test_report_with_a_narrow_interval_around_zero_finds_equivalence(make_comparison):
    comparison = make_comparison({"hard": BASELINE, "ols": UNDERCONFIDENT}, num_seeds=5, equivalence_margin=0.05)
    summary, text, _ = create_report(comparison)
    stats = summary["methods"][1]["measures"]["error"]
    assert (stats["finding"], summary["recommended"]) == ("equivalent", "hard")
    bound = float(re.search(r"`ols` is equivalent to `hard` within ([\d.]+) points", text)[1])
    assert 0 <= bound - 100 * max(-stats["low"], stats["high"]) < 0.1
