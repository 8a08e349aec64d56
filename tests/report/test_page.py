import pytest

from benchmarks.report import render_report


@pytest.mark.figures
def test_benchmark_page_with_rates_and_durations_shows_both():
    rate = {"name": "<a>", "examples_per_second": 20.0, "slowest": 10.0, "fastest": 30.0, "compile_seconds": None}
    benchmarks = [
        {"title": "rates", "baseline": "<a>", "rounds": 3, "rows": [rate]},
        {"title": "times", "baseline": "b", "unit": "seconds", "rows": [{"name": "b", "seconds": 1.5, "note": "cold"}]},
        {"title": "failures", "baseline": "c", "rows": [], "failures": ["out of memory"]},
    ]
    html = render_report({"machine": {"jax": "0.12"}, "races": benchmarks})
    assert all(text in html for text in ("&lt;a&gt;", "10.0 to 30.0", "1.50 s", "cold", "out of memory"))
    assert html.count("<svg") == 2
