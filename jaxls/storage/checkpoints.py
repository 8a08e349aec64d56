"""Saves and restores a run's state: flat, named arrays with no trace of the backend or of the device count."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from jaxls import files
from jaxls.errors import InputError
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import is_primary_host, sync_hosts
from jaxls.storage import schema
from jaxls.storage.checkpoint_files import (
    get_error_type,
    list_checkpoints,
    list_uncommitted_checkpoints,
    read_checkpoint,
)
from jaxls.storage.schema import LoopProgress

_MAX_TO_KEEP = 3
# The interval between two saves is this many times the duration of the last one, background included.
_INTERVAL_TO_DURATION = 50
_MIN_MID_EPOCH_INTERVAL_SECONDS = 10


class _SavePolicy:
    """An Orbax `SaveDecisionPolicy` that keeps the cost of saving under 2%, unless it is given an interval."""

    def __init__(self, epoch_boundaries: Iterable[int], interval_seconds: float | None) -> None:
        self._epoch_boundaries, self._interval_seconds = set(epoch_boundaries), interval_seconds
        self._start_time = self._end_time = time.monotonic()

    def should_save(self, step: Any, previous_steps: Any, *, context: Any) -> bool:
        if self._interval_seconds is not None:
            return time.monotonic() - self._start_time >= self._interval_seconds
        min_interval = 0 if step.step in self._epoch_boundaries else _MIN_MID_EPOCH_INTERVAL_SECONDS
        interval = max(_INTERVAL_TO_DURATION * (self._end_time - self._start_time), min_interval)
        return self._end_time >= self._start_time and time.monotonic() - self._end_time >= interval

    def record_start(self) -> None:
        self._start_time = time.monotonic()

    def record_end(self) -> None:
        self._end_time = time.monotonic()


class _StepNames:
    """An Orbax `NameFormat` that hides the user's own numbered directories, which retention would delete."""

    def __init__(self, standard_format: Any) -> None:
        self.build_name, self.find_step = standard_format.build_name, standard_format.find_step

    def find_all(self, directory: epath.Path) -> Iterator[Any]:
        return (self.find_step(directory, int(path.name)) for path in list_checkpoints(directory))


class Checkpoints:
    """Orbax's `CheckpointManager`, with a checksum and a fallback to the newest checkpoint that is intact."""

    def __init__(
        self, directory: epath.Path, epoch_boundaries: Iterable[int], interval_seconds: float | None = None
    ) -> None:
        self._directory = directory if files.is_remote(directory) else directory.resolve()  # Orbax needs that
        self._policy = _SavePolicy(epoch_boundaries, interval_seconds)
        self._saved_step = 0
        self._is_open = False

    def restore[State](self, initial_state: State, legacy_names: Mapping[str, str]) -> tuple[State, LoopProgress]:
        """Returns the newest intact checkpoint, or else `initial_state`. Call it first: it deletes damaged ones."""
        damaged_paths = []
        for path in list_checkpoints(self._directory):
            if (content := read_checkpoint(path)) is None:
                damaged_paths.append(path)
                continue
            try:
                state = schema.decode_arrays(content.arrays, initial_state, schema.STATE_KEYS, legacy_names)
            except ValueError as error:
                raise InputError(
                    f"{path} is of another model or method, whose code may have changed: {error}"
                ) from error
            for damaged_path in damaged_paths:
                log_info(f"The checkpoint {damaged_path} is damaged; falling back to {path}")
            self._saved_step = int(path.name)
            self._delete_unusable(damaged_paths)
            return state, content.progress
        if damaged_paths:
            raise InputError(f"every checkpoint in {self._directory} is damaged; remove that directory to start anew")
        self._delete_unusable([])
        return initial_state, LoopProgress()

    def should_save(self, step: int) -> bool:
        """Whether a save is due by this host's clock. It raises if the save in the background has failed."""
        with self._report_errors():
            self._manager.check_for_errors()
            return self._manager.should_save(step)

    def save(self, step: int, state: Any, progress: LoopProgress) -> None:
        """Returns once `state` is copied, and writes in the background. Every host must call it."""
        if step == self._saved_step:
            return
        import orbax.checkpoint as ocp

        with self._report_errors():
            self._manager.wait_until_finished()
            self._policy.record_start()
            # Orbax refuses arrays without elements.
            arrays = {
                name: value for name, value in schema.encode_arrays(state, schema.STATE_KEYS).items() if value.size
            }
            record = schema.encode_record(progress) | {"sha256": schema.hash_arrays(arrays)}
            items = ocp.args.Composite(state=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(record))
            self._manager.save(step, args=items, force=True)
        self._saved_step = step

    def close(self) -> None:
        """Waits for the save in the background."""
        if self._is_open:
            self._is_open = False
            with self._report_errors():
                self._manager.close()

    @functools.cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp  # here, because the first step should not wait for it

        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(_MAX_TO_KEEP),
            save_decision_policy=self._policy,
            step_name_format=_StepNames(ocp.step.standard_name_format()),
            async_options=ocp.options.AsyncOptions(post_finalization_callback=self._policy.record_end),
        )
        manager = ocp.CheckpointManager(self._directory, options=options)
        self._is_open = True
        return manager

    def _delete_unusable(self, damaged_paths: list[epath.Path]) -> None:
        sync_hosts()  # every host has read what it needs
        if is_primary_host():
            for path in damaged_paths + list_uncommitted_checkpoints(self._directory):
                path.rmtree()
        sync_hosts()

    @contextlib.contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise  # of a device or another host, not of the disk
        except Exception as error:  # Orbax and TensorStore raise many kinds
            self._is_open = False
            cause = "the disk is full" if "No space left" in str(error) else str(error).partition("\n")[0][:200]
            message = f"cannot save in {self._directory}: {cause}. Earlier checkpoints are intact"
            raise get_error_type(error)(message) from error
