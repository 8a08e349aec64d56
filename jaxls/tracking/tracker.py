"""The interface of a metrics writer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

type EpochRecord = dict[str, Any]  # a line of metrics.jsonl: "epoch", "step", and numbers by key


class Tracker:
    """Receives what a run reports. Every method does nothing unless a subclass overrides it."""

    def log_config(self, settings: Mapping[str, Any]) -> None:
        """Called once, before the first step of this process."""

    def log_metrics(self, record: EpochRecord) -> None:
        """Called after each epoch."""

    def log_array(self, name: str, epoch: int, array: np.ndarray) -> None:
        """Called with the (K, K) "soft_labels" after a few epochs, if the method has any."""

    def log_summary(self, result: Mapping[str, Any]) -> None:
        """Called with the content of result.json when the run is complete."""

    def close(self) -> None:
        """Called last, also after an error."""


class CompositeTracker(Tracker):
    """Forwards every call to each of `trackers`."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = trackers

    def log_config(self, settings: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log_config(settings)

    def log_metrics(self, record: EpochRecord) -> None:
        for tracker in self._trackers:
            tracker.log_metrics(record)

    def log_array(self, name: str, epoch: int, array: np.ndarray) -> None:
        for tracker in self._trackers:
            tracker.log_array(name, epoch, array)

    def log_summary(self, result: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log_summary(result)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
