"""Writes TensorBoard events. Each process adds an event file, which a running TensorBoard picks up."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxls import files
from jaxls.storage.workdir import Workdir
from jaxls.tracking.tracker import EpochRecord, Tracker
from jaxls.tracking.upload_schedule import UploadSchedule

# Format 1's only event file. It sorts after every timestamped name, so TensorBoard would ignore newer files.
_LEGACY_FILE_NAME = "events.out.tfevents.jaxls"


class TensorBoardTracker(Tracker):
    def __init__(self, workdir: Workdir, history: Sequence[EpochRecord]) -> None:
        self._directory, self._history = workdir.tensorboard, list(history)
        self._writer: Any = None
        self._local_directory = os.fspath(self._directory)
        self._resources = contextlib.ExitStack()
        self._uploads = UploadSchedule(self._upload_events)

    def log_config(self, settings: Mapping[str, Any]) -> None:
        self._uploads.set_config(settings)

    def log_metrics(self, record: EpochRecord) -> None:
        for each in [record] if self._writer else [*self._open_writer(), record]:
            for key, value in each.items():
                self._writer.add_scalar(key.replace("_", "/", 1), value, each["step"])
        self._writer.flush()
        if files.is_remote(self._directory):
            self._uploads.add_epoch(record)

    def close(self) -> None:
        with self._resources:
            self._uploads.flush()

    def _upload_events(self) -> None:
        for path in Path(self._local_directory).iterdir():
            files.write_bytes(self._directory / path.name, path.read_bytes())

    def _open_writer(self) -> list[EpochRecord]:
        """Returns the earlier epochs that no event file holds."""
        from tensorboard.summary import Writer  # here, because the first step should not wait for Protobuf

        self._directory.mkdir(exist_ok=True)
        if (legacy_file := self._directory / _LEGACY_FILE_NAME).exists():
            legacy_file.unlink()
        missing_records = [] if any(self._directory.glob("events.*")) else self._history
        if files.is_remote(self._directory):
            self._local_directory = self._resources.enter_context(tempfile.TemporaryDirectory())
        self._writer = self._resources.enter_context(contextlib.closing(Writer(self._local_directory)))
        return missing_records
