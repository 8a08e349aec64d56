"""Trains each trial as an ordinary run, in its own workdir."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from jaxls import files
from jaxls.comparison.folds import assign_folds, select_test_examples
from jaxls.comparison.results import Run, Score, SoftLabels
from jaxls.comparison.trials import Trial, compute_score, make_file_name
from jaxls.config import Config
from jaxls.data.dataset import Dataset
from jaxls.errors import ChangedInputsError, DivergenceError, InputError, summarize_items
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import is_primary_host, sync_hosts
from jaxls.storage.pending_work import find_pending_work
from jaxls.storage.workdir import Workdir
from jaxls.training.trainer import Trainer


def split_pool(pool: Dataset, fold_count: int, validation_fraction: float) -> list[Dataset]:
    """Returns the dataset of each fold."""
    folds = assign_folds(pool.train, fold_count)
    datasets = [
        pool.replace(train=pool.train.select(folds != fold), test=select_test_examples(pool.train, folds == fold))
        for fold in range(fold_count)
    ]
    return [each.with_validation(validation_fraction) for each in datasets] if validation_fraction else datasets


class WorkdirRunner:
    """A `Runner` with a trainer for each fold. With `names_rates`, a workdir's name includes its learning rate."""

    def __init__(
        self, config: Config, trainers: Sequence[Trainer], directory: epath.Path, *, names_rates: bool
    ) -> None:
        self._config, self._trainers, self._directory, self._names_rates = config, trainers, directory, names_rates
        self.test_splits = [trainer.dataset.test for trainer in trainers]
        self.has_noisy_validation = any(trainer.dataset.has_noisy_validation for trainer in trainers)

    def check_trials(self, trials: Iterable[Trial]) -> None:
        """Raises `InputError` if any of `trials` is stored with other inputs."""
        errors: list[ChangedInputsError] = []
        stored_names = {path.name for path in self._directory.iterdir()} if self._directory.is_dir() else set()
        for trial in trials:
            try:
                if self._get_name(trial) in stored_names:
                    self._trainers[trial.fold].check_run(self._create_config(trial))
            except ChangedInputsError as error:
                errors.append(error)
        if errors:
            inputs = dict.fromkeys(name for error in errors for name in error.inputs)
            raise InputError(
                f"{', '.join(inputs)} changed since {len(errors):,} of the runs began; choose another --workdir, "
                f"or delete these to train them again: {summarize_items([error.path for error in errors])}"
            )

    def validate(self, trials: Sequence[Trial]) -> list[Score | None]:
        def score_run(run: Run) -> Score:
            predictions = run.read_predictions()
            return compute_score(predictions["validation_logits"], predictions["validation_labels"])

        self._train_trials(trials, "validation")
        return [score_run(run) if run.result else None for run in map(self._read_run, trials)]

    def test(self, trials: Sequence[Trial]) -> list[Run]:
        self._train_trials(trials, "test")
        return list(map(self._read_run, trials))

    def _get_name(self, trial: Trial) -> str:
        spec, rate = trial.candidate
        name = make_file_name(spec) + (f"-lr{rate}" if self._names_rates else "")
        name += f"-fold{trial.fold}" if len(self._trainers) > 1 else ""
        return f"{name}-seed{trial.seed}"

    def _create_config(self, trial: Trial) -> Config:
        (spec, rate), workdir = trial.candidate, str(self._directory / self._get_name(trial))
        return dataclasses.replace(self._config, smoothing=spec, learning_rate=rate, seed=trial.seed, workdir=workdir)

    def _train_trials(self, trials: Sequence[Trial], split_name: str) -> None:
        """Shows each run's accuracy on `split_name`."""
        self.check_trials(trials)
        # In order of seed, so that an interrupted comparison has every method for its first seeds.
        distinct = sorted(dict.fromkeys(trials), key=lambda trial: trial.seed)
        pending = [trial for trial in distinct if _is_pending(self._create_config(trial))]
        log_info(f"{'Testing' if split_name == 'test' else 'Tuning'}: {len(pending)} of {len(distinct)} runs pending")
        sync_hosts()  # every host must have read the directory before the primary host writes to it
        end_steps = np.cumsum([0, *(self._trainers[trial.fold].plan.total_steps for trial in pending)]).tolist()
        with self._trainers[0].create_progress(end_steps[-1]) as progress:
            for number, trial in enumerate(pending, 1):
                config = self._create_config(trial)
                workdir, rate = Workdir(config.get_workdir()), f", rate {config.learning_rate:g}" * self._names_rates
                progress.prefix = f"run {number}/{len(pending)}, {config.smoothing}{rate}, seed {trial.seed}: "
                try:
                    self._trainers[trial.fold].run(config, progress)
                    status = f"{split_name} accuracy {workdir.read_stored_result()[f'{split_name}_accuracy']:.2%}"
                except DivergenceError as error:
                    status = f"diverged ({error})"
                    progress.skip_steps(end_steps[number] - progress.step)
                    if is_primary_host():
                        files.write_bytes(workdir.divergence, f"{error}\n".encode())
                progress.log_summary(progress.prefix + status)
        sync_hosts()

    def _read_run(self, trial: Trial) -> Run:
        workdir = Workdir(self._create_config(trial).get_workdir())
        result = workdir.read_result() if workdir.result.exists() else None
        return Run(
            method=trial.candidate.method,
            seed=trial.seed,
            result=result,
            history=workdir.read_history() if result else [],
            read_predictions=functools.partial(files.read_arrays, workdir.predictions),
            read_soft_labels=functools.partial(_read_soft_labels, workdir),
        )


def _is_pending(config: Config) -> bool:
    workdir = Workdir(config.get_workdir())
    return not (workdir.divergence.exists() or find_pending_work(workdir, config.get_metric_flags()).is_complete)


def _read_soft_labels(workdir: Workdir, class_indices: Sequence[int]) -> SoftLabels:
    def read_submatrix(path: epath.Path) -> np.ndarray:
        return np.array(files.map_array(path)[np.ix_(class_indices, class_indices)])

    paths = workdir.soft_labels_by_epoch.glob("[0-9]*.npy") if workdir.soft_labels_by_epoch.exists() else []
    by_epoch = {int(path.stem): read_submatrix(path) for path in paths if path.stem.isdecimal()}
    return SoftLabels(read_submatrix(workdir.soft_labels) if workdir.soft_labels.exists() else None, by_epoch)
