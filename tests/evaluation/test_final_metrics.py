import numpy as np
import pytest

from jaxls.data.dataset import Dataset, Split
from jaxls.evaluation.final_metrics import compute_final_metrics


@pytest.mark.parametrize(("noise_rate", "expected_split"), [(0, "validation"), (0.4, "test")])
def test_temperature_suits_the_test_split_when_validation_labels_have_unknown_noise(noise_rate, expected_split):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (2, 3000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(-1)  # calibrated at a temperature of 1
    labels[0] = np.where(rng.random(3000) < noise_rate, rng.integers(5, size=3000), labels[0])
    validation, test = (Split.from_arrays(np.zeros((3000, 1), np.float32), each) for each in labels)
    predictions = {"validation_logits": logits[0], "validation_labels": labels[0]}
    predictions |= {"test_logits": logits[1], "test_labels": labels[1]}
    metrics = compute_final_metrics(None, None, Dataset(test, test, tuple("abcde"), validation=validation), predictions)
    assert metrics["temperature_split"] == expected_split
    assert metrics["temperature"] == pytest.approx(1, abs=0.1)
