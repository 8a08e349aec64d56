"""Writes metrics.jsonl."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxls import files
from jaxls.storage.workdir import Workdir
from jaxls.tracking.tracker import EpochRecord, Tracker
from jaxls.tracking.upload_schedule import UploadSchedule


class JsonlTracker(Tracker):
    def __init__(self, workdir: Workdir, history: Sequence[EpochRecord]) -> None:
        """Starts the file from `history`, and so drops any later epoch that a killed run had written."""
        self._path, self._content = workdir.metrics, bytearray(_encode_lines(history))
        self._uploads = UploadSchedule(self._write_content)
        self._write_content()

    def log_config(self, settings: Mapping[str, Any]) -> None:
        self._uploads.set_config(settings)

    def log_metrics(self, record: EpochRecord) -> None:
        if files.is_remote(self._path):
            self._content += _encode_lines([record])
            self._uploads.add_epoch(record)
            return
        with open(self._path, "ab") as file:  # in place, so that `tail -f` works
            file.write(_encode_lines([record]))

    def close(self) -> None:
        self._uploads.flush()

    def _write_content(self) -> None:
        files.write_bytes(self._path, bytes(self._content))


def _encode_lines(records: Sequence[EpochRecord]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()
