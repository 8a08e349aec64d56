"""Limits how often a tracker rewrites its object in a bucket, where it cannot append."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxls.tracking.tracker import EpochRecord

_MIN_INTERVAL_SECONDS = 10


class UploadSchedule:
    """Calls `upload` after the first and the last epoch, and between them at most every 10 seconds."""

    def __init__(self, upload: Callable[[], None]) -> None:
        self._upload, self._upload_time = upload, -math.inf
        self._last_epoch: int | None = None
        self._is_pending = False

    def set_config(self, settings: Mapping[str, Any]) -> None:
        """Reads the epoch count, so that the object is complete before result.json marks the run as complete."""
        self._last_epoch = settings.get("epochs")

    def add_epoch(self, record: EpochRecord) -> None:
        """Notes that the content now includes `record`, and uploads it if that is due."""
        self._is_pending = True
        if record["epoch"] == self._last_epoch or time.monotonic() - self._upload_time >= _MIN_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Uploads any epochs that are not in the bucket."""
        if self._is_pending:
            self._is_pending = False  # an upload that has raised is not repeated while the run unwinds
            self._upload()
            self._upload_time = time.monotonic()
