"""What the loop does after each epoch."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from jaxls.errors import DivergenceError
from jaxls.evaluation.metrics import compute_metrics
from jaxls.storage.workdir import Workdir
from jaxls.tracking.progress import Progress
from jaxls.tracking.tracker import EpochRecord, Tracker
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.state import TrainState

_MAX_SOFT_LABEL_SNAPSHOTS = 8


class EpochEnd(NamedTuple):
    epoch: int  # counted from 1
    state: TrainState
    record: EpochRecord  # with the metrics of the callbacks so far


class Callback(Protocol):
    def __call__(self, event: EpochEnd) -> Mapping[str, float] | None:
        """Returns metrics to add to the epoch's record, if any."""


class HeldOutEvaluation:
    """Scores the validation split, or else the test split, and shows the epoch's line."""

    def __init__(self, steps: CompiledSteps, progress: Progress, sample_size: int | None) -> None:
        """Before the last epoch, it scores only `sample_size` examples, if that is given."""
        self._evaluator, self._plan, self._progress = steps.network.evaluator, steps.plan, progress
        self._split_name, self._split = next(iter(steps.network.dataset.held_out_splits.items()))
        self._sample = self._split.stratified_split(sample_size)[0] if sample_size else self._split
        self.final_logits: dict[str, np.ndarray] = {}  # by split, if the last epoch ended in this process

    def __call__(self, event: EpochEnd) -> dict[str, float]:
        is_last = event.epoch == self._plan.epochs
        split = self._split if is_last else self._sample
        logits = self._evaluator.compute_logits(
            event.state.eval_variables, split, scale=self._plan.get_scale(event.epoch - 1)
        )
        if not np.isfinite(logits).all():
            raise DivergenceError(
                f"the predictions are not finite after step {event.record['step']:,}; try a lower --learning_rate"
            )
        if is_last:
            self.final_logits[self._split_name] = logits
        metrics = compute_metrics(logits, split.labels)
        self._progress.log_epoch(
            f"epoch {event.epoch}/{self._plan.epochs}: loss {event.record['train_loss']:.4f}, "
            f"{self._split_name} accuracy {metrics['accuracy']:.2%}"
        )
        return {f"{self._split_name}_{key}": value for key, value in metrics.items()}


class TrainingSummary:
    """Shows the epoch's line of a run that trains on all the data."""

    def __init__(self, steps: CompiledSteps, progress: Progress) -> None:
        self._epoch_count, self._progress = steps.plan.epochs, progress

    def __call__(self, event: EpochEnd) -> None:
        self._progress.log_epoch(f"epoch {event.epoch}/{self._epoch_count}: loss {event.record['train_loss']:.4f}")


class EnsembleSnapshots:
    """Stores the test logits of `member_count` evenly spaced epochs, of which the last is the run's."""

    def __init__(self, steps: CompiledSteps, workdir: Workdir, member_count: int) -> None:
        self._network, self._plan, self._workdir = steps.network, steps.plan, workdir
        self._epochs = {steps.plan.epochs * rank // member_count for rank in range(1, member_count + 1)}

    def __call__(self, event: EpochEnd) -> None:
        if event.epoch in self._epochs:
            logits = self._network.evaluator.compute_logits(
                event.state.eval_variables, self._network.dataset.test, scale=self._plan.get_scale(event.epoch - 1)
            )
            self._workdir.write_ensemble_member(event.epoch, logits)


class SoftLabelSnapshots:
    """Logs the method's soft-label matrix, if it has one."""

    def __init__(self, steps: CompiledSteps, tracker: Tracker) -> None:
        self._steps, self._tracker, self._epochs = steps, tracker, _list_snapshot_epochs(steps.plan.epochs)

    def __call__(self, event: EpochEnd) -> None:
        if event.epoch in self._epochs and (matrix := self._steps.get_soft_labels(event.state)) is not None:
            self._tracker.log_array("soft_labels", event.epoch, matrix)


def _list_snapshot_epochs(epochs: int) -> list[int]:
    """Returns up to 8 geometrically spaced epochs in [1, `epochs`]. The matrix changes most at first."""
    ranks = np.arange(1, min(epochs, _MAX_SOFT_LABEL_SNAPSHOTS) + 1)
    return np.maximum(ranks, np.geomspace(1, epochs, len(ranks)).round()).astype(int).tolist()
