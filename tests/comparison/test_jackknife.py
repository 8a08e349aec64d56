import numpy as np
import pytest

from jaxls.comparison import jackknife
from jaxls.evaluation.metrics import METRICS, Metric
from jaxls.evaluation.per_example import compute_per_example_metrics

CUSTOM_METRIC = Metric("test_median_nll", "median_nll", "", "", lambda values: np.median(values.nll))


@pytest.mark.parametrize(
    "metric", [metric for metric in (*METRICS.values(), CUSTOM_METRIC) if metric.compute], ids=lambda each: each.name
)
def test_compute_replicates_matches_metric_without_each_group(metric):
    generator = np.random.default_rng(0)
    logits, labels = generator.normal(size=(250, 7)), generator.integers(7, size=250)
    groups = jackknife.assign_blocks(250)
    replicates = jackknife.compute_replicates(metric, compute_per_example_metrics(logits, labels), groups)
    for group in (0, 99):
        value = metric.compute(compute_per_example_metrics(logits[groups != group], labels[groups != group]))
        assert replicates[group] == pytest.approx(1 - value if metric.higher_is_better else value)
