"""What belongs to one run, as opposed to the data and the compiled functions that runs share."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxls.storage.checkpoints import Checkpoints
from jaxls.storage.schema import LoopProgress
from jaxls.storage.workdir import Workdir
from jaxls.tracking.registry import create_tracker
from jaxls.tracking.tracker import Tracker
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.state import TrainState


class RunContext(NamedTuple):
    workdir: Workdir
    checkpoints: Checkpoints
    tracker: Tracker
    progress: LoopProgress  # the history, which the loop extends


@contextlib.contextmanager
def open_run(
    workdir: Workdir, steps: CompiledSteps, seed: int, checkpoint_seconds: float | None, user_tracker: str | None
) -> Iterator[tuple[RunContext, TrainState]]:
    """Yields the run's context, and its replicated state: that of the newest checkpoint, or else the initial one."""
    with contextlib.closing(
        Checkpoints(workdir.checkpoints, steps.plan.epoch_boundaries, checkpoint_seconds)
    ) as checkpoints:
        state, progress = checkpoints.restore(steps.create_state(seed), steps.network.template.list_legacy_names())
        with contextlib.closing(create_tracker(workdir, progress.history, user_tracker)) as tracker:
            yield RunContext(workdir, checkpoints, tracker, progress), steps.parallel.replicate(state)
