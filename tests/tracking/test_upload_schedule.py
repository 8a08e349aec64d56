import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxls.storage.workdir import Workdir
from jaxls.tracking.jsonl import JsonlTracker
from jaxls.tracking.tensorboard import TensorBoardTracker


@pytest.fixture
def clock(monkeypatch):
    """Treats local paths as objects in a bucket, and records the simulated time of each write."""
    clock = SimpleNamespace(seconds=0.0, write_times=[])
    path_type = type(Workdir("run").path)
    write_bytes = path_type.write_bytes

    def record_write(path, content):
        clock.write_times.append(clock.seconds)
        write_bytes(path, content)

    def advance_clock(seconds):
        clock.seconds += seconds

    mock_time = SimpleNamespace(monotonic=lambda: clock.seconds, sleep=advance_clock)
    monkeypatch.setattr("jaxls.files.time", mock_time)
    monkeypatch.setattr("jaxls.tracking.upload_schedule.time", mock_time)
    monkeypatch.setattr("jaxls.files._object_write_times", {})
    monkeypatch.setattr("jaxls.files.is_remote", lambda path: True)
    monkeypatch.setattr(path_type, "write_bytes", record_write)
    Path("run").mkdir()
    return clock


def log_epochs(tracker_type, clock, epoch_count):
    tracker = tracker_type(Workdir("run"), [])
    tracker.log_config({"epochs": 82})
    for epoch in range(1, epoch_count + 1):
        clock.seconds += 0.25
        tracker.log_metrics({"epoch": epoch, "step": epoch})
    return tracker


def read_epochs():
    return [json.loads(line)["epoch"] for line in Path("run/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("tracker_type", [JsonlTracker, TensorBoardTracker])
def test_tracker_in_bucket_with_fast_epochs_writes_at_most_once_per_second(clock, tracker_type):
    log_epochs(tracker_type, clock, 82).close()
    assert 4 <= len(clock.write_times) <= 5
    assert min(later - earlier for earlier, later in itertools.pairwise(clock.write_times)) >= 1


def test_jsonl_tracker_in_bucket_is_complete_after_the_last_epoch_without_close(clock):
    log_epochs(JsonlTracker, clock, 82)
    assert read_epochs() == list(range(1, 83))


def test_jsonl_tracker_in_bucket_uploads_pending_epochs_on_close(clock):
    tracker = log_epochs(JsonlTracker, clock, 5)
    assert read_epochs() == [1]
    tracker.close()
    assert read_epochs() == [1, 2, 3, 4, 5]
