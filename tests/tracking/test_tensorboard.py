import contextlib

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from tiny import read_run

from jaxls.storage.workdir import Workdir
from jaxls.tracking.tensorboard import TensorBoardTracker

RECORDS = [{"epoch": epoch, "step": 10 * epoch, "train_loss": 1 / epoch} for epoch in (1, 2, 4)]


def read_losses(reader):
    return {event.step: float(make_ndarray(event.tensor_proto)) for event in reader.Reload().Tensors("train/loss")}


def log_epoch(index):
    with contextlib.closing(TensorBoardTracker(Workdir("."), RECORDS[:index])) as tracker:
        tracker.log_metrics(RECORDS[index])


def test_tensorboard_of_a_complete_run_has_each_epoch(reference_run):
    expected = {record["step"]: record["train_loss"] for record in read_run(reference_run)[1]}
    assert read_losses(EventAccumulator(f"{reference_run}/tensorboard")) == pytest.approx(expected)


def test_tensorboard_that_is_running_sees_the_epochs_after_a_resume():
    log_epoch(0)
    reader = EventAccumulator("tensorboard")
    assert read_losses(reader) == {10: 1}
    log_epoch(1)
    assert read_losses(reader) == {10: 1, 20: 0.5}


def test_tensorboard_after_a_resume_from_format_1_has_the_earlier_epochs(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard/events.out.tfevents.jaxls").touch()
    log_epoch(2)
    assert read_losses(EventAccumulator("tensorboard")) == {10: 1, 20: 0.5, 40: 0.25}
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
