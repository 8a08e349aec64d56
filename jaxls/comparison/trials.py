"""What a comparison asks of the code that trains its candidates."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxls.comparison.results import Candidate, Run, Score
from jaxls.data.dataset import Split
from jaxls.evaluation.calibration import fit_temperature
from jaxls.evaluation.metrics import compute_balanced_accuracy
from jaxls.evaluation.per_example import compute_per_example_metrics

_MAX_FITTED_LOGITS, _MIN_FITTED_EXAMPLES = 1 << 18, 1000


class Trial(NamedTuple):
    candidate: Candidate
    fold: int  # the index of the test fold, which it does not train on
    seed: int


class Runner(Protocol):
    """Trains the trials that are not stored yet."""

    test_splits: list[Split]  # of each fold
    has_noisy_validation: bool

    def validate(self, trials: Sequence[Trial]) -> list[Score | None]:
        """Returns each trial's score on validation data, or `None` if it diverged. No test label is read."""

    def test(self, trials: Sequence[Trial]) -> list[Run]:
        """Returns each trial's run on its test fold."""


def compute_score(logits: np.ndarray, labels: np.ndarray) -> Score:
    """Scores (N, K) validation logits."""
    fitted_count = max(_MAX_FITTED_LOGITS // logits.shape[1], _MIN_FITTED_EXAMPLES)
    sample = slice(None, None, max(1, len(labels) // fitted_count))
    temperature = fit_temperature(logits[sample], labels[sample])
    values = compute_per_example_metrics(logits, labels, temperature)
    errors = (1 - float(values.correct.mean()), 1 - compute_balanced_accuracy(values))
    return Score(*errors, float(values.nll.mean()), temperature)


def make_file_name(spec: str) -> str:
    """Returns a name that is safe in a path, and differs for each `spec`."""
    name = re.sub(r"[^\w.,=-]+", "_", spec)[:80]
    return name if name == spec else f"{name}-{hashlib.sha256(ascii(spec).encode()).hexdigest()[:8]}"
