"""Checks the files of a trained run, and decides what must be rebuilt and from what."""

from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath

from jaxls import files
from jaxls.errors import DamagedFileError, InputError
from jaxls.evaluation.extra_metrics import MetricFlags, list_pending_metrics
from jaxls.storage.checkpoint_files import list_checkpoints
from jaxls.storage.workdir import Workdir


class PendingWork(NamedTuple):
    result: dict[str, Any] | None  # the stored one, if it can be read
    needs_state: bool  # whether the loop must run: to train, or only to restore the last checkpoint
    needs_model: bool  # whether to write the model. A model that is intact and has a result is never rewritten
    needs_predictions: bool
    needs_metrics: bool  # whether the flags ask for new extra metrics
    damaged_paths: list[epath.Path]

    @property
    def is_complete(self) -> bool:
        return self.result is not None and not (self.needs_state or self.needs_predictions or self.needs_metrics)


def find_pending_work(workdir: Workdir, metric_flags: MetricFlags) -> PendingWork:
    """Changes nothing. Raises `InputError` for a file that is damaged, or is needed, and cannot be rebuilt."""
    damaged_paths: list[epath.Path] = []

    def is_intact(path: epath.Path, read: Callable[[], Any]) -> bool:
        try:
            return path.exists() and read() is not None
        except DamagedFileError:
            damaged_paths.append(path)
            return False

    has_checkpoint = bool(list_checkpoints(workdir.checkpoints))
    has_result = is_intact(workdir.result, workdir.read_stored_result)
    if not has_result and (has_checkpoint or not (workdir.model.exists() or damaged_paths)):
        return PendingWork(None, True, True, True, True, damaged_paths)

    has_model = is_intact(workdir.model, lambda: workdir.read_model_arrays(verify=has_result))
    has_predictions = is_intact(workdir.predictions, workdir.read_predictions)
    has_history = is_intact(workdir.metrics, workdir.read_history)
    has_soft_labels = is_intact(workdir.soft_labels, lambda: files.map_array(workdir.soft_labels))
    result = workdir.read_result(use_predictions=has_predictions) if has_result else None
    needs_metrics = bool(list_pending_metrics(metric_flags, result))
    needs_state = has_checkpoint and not (has_model and has_history and has_soft_labels)

    if not has_checkpoint:
        rebuildable = (workdir.result, workdir.predictions) if has_model else ()
        for path in damaged_paths:
            if path not in rebuildable:
                raise DamagedFileError(
                    f"{path} is damaged, and no checkpoint is left to rebuild it; restore or delete it"
                )
        if needs_metrics and not has_model:
            raise InputError(f"{workdir.model} is missing, and no checkpoint is left to rebuild it")
    needs_predictions = not has_predictions and (has_model or has_checkpoint)
    return PendingWork(
        result, needs_state, needs_state and not has_model, needs_predictions, needs_metrics, damaged_paths
    )
