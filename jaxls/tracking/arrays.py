"""Writes each logged array to NAME_by_epoch/EPOCH.npy."""

from collections.abc import Sequence

import numpy as np

from jaxls import files
from jaxls.storage.workdir import Workdir
from jaxls.tracking.tracker import EpochRecord, Tracker


class ArrayTracker(Tracker):
    def __init__(self, workdir: Workdir, history: Sequence[EpochRecord]) -> None:
        self._workdir = workdir

    def log_array(self, name: str, epoch: int, array: np.ndarray) -> None:
        directory = self._workdir.path / f"{name}_by_epoch"
        directory.mkdir(exist_ok=True)
        files.write_arrays(directory / f"{epoch}.npy", array)
