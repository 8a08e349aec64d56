"""Trains a comparison's recommendation on all the data that it may use."""

import dataclasses
import itertools

import numpy as np
from etils import epath

from jaxls.config import Config
from jaxls.data.dataset import Dataset
from jaxls.errors import InputError
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import find_devices, is_primary_host, sync_hosts
from jaxls.storage.pending_work import find_pending_work
from jaxls.storage.workdir import Workdir
from jaxls.training.methods import needs_teacher
from jaxls.training.trainer import Trainer


def train_best(config: Config, directory: epath.Path, pool: Dataset, test_estimate: np.ndarray | None) -> None:
    """Brings `directory`/best up to date. A run of an earlier recommendation moves to replaced/.

    Args:
        config: The comparison's config, with the recommended method and learning rate.
        directory: The comparison's workdir.
        pool: The data. Its training split contains its test split if `test_estimate` is given.
        test_estimate: The (N, K) test logits of the comparison's models with these settings.
    """
    changes = {"validation_fraction": 0.0, "teacher": config.teacher if needs_teacher(config.smoothing) else None}
    if test_estimate is not None:  # these would be measured on training examples
        changes |= {"tta": False, "attacks": "", "human_votes": None, "ensemble_size": 0}
    config = dataclasses.replace(config, workdir=str(directory / "best"), **changes)  # type: ignore[arg-type]
    workdir = Workdir(directory / "best")
    trainer = Trainer(config, pool, find_devices(config.accelerator), test_estimate=test_estimate)
    try:
        trainer.check_run(config)
    except InputError:
        if not workdir.description.exists():
            raise
        _move_to_replaced(workdir.path)
    if not find_pending_work(workdir, config.get_metric_flags()).is_complete:
        log_info(
            f"Training {config.smoothing} at rate {config.learning_rate:g} on {pool.train.size:,} examples, in best/"
        )
        with trainer.create_progress(trainer.plan.total_steps) as progress:
            trainer.run(config, progress)


def _move_to_replaced(path: epath.Path) -> None:
    sync_hosts()
    if is_primary_host():
        paths = (path.parent / "replaced" / f"best-{number}" for number in itertools.count(1))
        destination = next(each for each in paths if not each.exists())
        destination.parent.mkdir(exist_ok=True)
        path.rename(destination)
        log_info(f"best/ held another model, which is now in {destination}")
    sync_hosts()
