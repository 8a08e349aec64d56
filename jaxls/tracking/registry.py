"""The trackers that every run writes to."""

from collections.abc import Callable, Sequence

from jaxls.runtime.distributed import is_primary_host
from jaxls.storage.workdir import Workdir
from jaxls.tracking.arrays import ArrayTracker
from jaxls.tracking.jsonl import JsonlTracker
from jaxls.tracking.tensorboard import TensorBoardTracker
from jaxls.tracking.tracker import CompositeTracker, EpochRecord, Tracker
from jaxls.tracking.user_tracker import UserTracker

# Each takes the workdir, and the epochs before the checkpoint that the run resumes from.
TRACKERS: dict[str, Callable[[Workdir, Sequence[EpochRecord]], Tracker]] = {
    "jsonl": JsonlTracker,
    "tensorboard": TensorBoardTracker,
    "arrays": ArrayTracker,
}


def create_tracker(workdir: Workdir, history: Sequence[EpochRecord], user_factory: str | None = None) -> Tracker:
    """`user_factory` is the value of `--tracker`. Hosts other than the primary one get a tracker that does nothing."""
    if not is_primary_host():
        return Tracker()
    user_trackers = [UserTracker(user_factory, str(workdir.path))] if user_factory else []
    return CompositeTracker([*(create(workdir, history) for create in TRACKERS.values()), *user_trackers])
