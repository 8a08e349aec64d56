"""Trains the trials of a small model on vectors many at a time, and stores their scores and logits but no models."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from jaxls import files
from jaxls.comparison.folds import assign_folds, limit_fold_count, select_test_examples
from jaxls.comparison.results import Candidate, Run, Score, SoftLabels
from jaxls.comparison.trials import Trial, compute_score, make_file_name
from jaxls.config import Config
from jaxls.data.dataset import Dataset, Split
from jaxls.errors import DamagedFileError, InputError
from jaxls.evaluation.calibration import fit_sampled_temperature, is_validation_noisier
from jaxls.evaluation.final_metrics import compute_noise_metrics
from jaxls.runtime.console import log_info
from jaxls.smoothing.strengths import split_strength
from jaxls.storage.fingerprints import list_changed_inputs
from jaxls.training.batched import BatchedResult, BatchedTrainer, Holdout, TrainingRequest
from jaxls.training.network import VectorNetwork
from jaxls.training.trainer import Trainer

_INNER_FOLD_COUNT = 5
_MIN_SHARED_FOLD_COUNT = 4
# A candidate trains once for each inner fold, until those hold this many examples.
_MIN_VALIDATION_EXAMPLES = 1200
_MAX_VALIDATION_EXAMPLES = 5000


class _Validation(NamedTuple):
    """An inner fold. Two of them share their models if they hold out the same examples."""

    name: str
    holdout_name: str
    split: Split


class BatchedRunner:
    """A `Runner` on the pool of `trainer`. Tuning is cross-validated within the training examples of each fold."""

    def __init__(self, config: Config, trainer: Trainer, directory: epath.Path, fold_count: int, *, tune: bool) -> None:
        self._trainer, self._directory, self._class_weights = trainer, directory / "trials", config.class_weights
        self._fold_count, self._tune, self._tuning_seed = fold_count, tune, config.seed
        self._index_path = self._directory / "scores.json"
        self._index = files.read_json(self._index_path) if self._index_path.exists() else {"inputs": {}, "scores": {}}
        self._holdout_masks: dict[str, tuple[np.ndarray, Split]] = {}
        self._get_holdout = functools.cache(lambda name: Holdout(self._network, *self._holdout_masks[name]))
        pool, validation = trainer.dataset.train, trainer.dataset.validation
        self.has_noisy_validation = validation is None and bool((pool.labels != pool.source_labels).any())
        self._folds = self._assign_test_folds()
        self.test_splits = self._select_test_splits(trainer.dataset)

    def check_trials(self, trials: Iterable[Trial]) -> None:
        """Raises `InputError` if the inputs of the stored trials have changed."""
        for spec in dict.fromkeys(split_strength(trial.candidate.method)[0] for trial in trials):
            fingerprints = self._trainer.compute_fingerprints(spec)
            if changed_inputs := list_changed_inputs(self._index["inputs"], fingerprints):
                raise InputError(
                    f"{', '.join(changed_inputs)} changed since the comparison began; choose another --workdir, "
                    f"or delete {self._directory} to train again"
                )
            self._index["inputs"] |= fingerprints

    def validate(self, trials: Sequence[Trial]) -> list[Score | None]:
        scores = self._index["scores"]
        pending = dict.fromkeys(
            (trial.candidate, validation.holdout_name, trial.seed)
            for trial in trials
            for validation in self._validations[trial.fold]
            if _make_key(trial.candidate, validation.name, trial.seed) not in scores
        )
        if pending:
            try:
                for (candidate, holdout_name, seed), model in self._train_models("Tuning", list(pending)):
                    for validation in (each for fold in self._validations for each in fold):
                        if validation.holdout_name == holdout_name:
                            logits = self._compute_logits(model, validation.split)
                            score = None if logits is None else compute_score(logits, validation.split.labels)
                            scores[_make_key(candidate, validation.name, seed)] = score
            finally:
                self._write_index()
        return [self._read_score(trial) for trial in trials]

    def test(self, trials: Sequence[Trial]) -> list[Run]:
        pending = {
            (trial.candidate, f"test{trial.fold}", trial.seed): trial for trial in trials if not self._is_stored(trial)
        }
        if pending:
            self._write_index()
            for fold, split in enumerate(self._vector_test_splits):
                self._holdout_masks[f"test{fold}"] = (self._folds == fold, split)
            for request, model in self._train_models("Testing", list(pending)):
                self._write_trial(pending[request], model)
        return list(map(self._read_run, trials))

    @functools.cached_property
    def _network(self) -> VectorNetwork:
        """With a frozen backbone, the first use extracts the features."""
        network = self._trainer.trained_network
        assert isinstance(network, VectorNetwork)
        return network

    @functools.cached_property
    def _batched_trainer(self) -> BatchedTrainer:
        return BatchedTrainer(self._network, self._trainer.sampler, self._class_weights)

    @functools.cached_property
    def _vector_test_splits(self) -> list[Split]:
        return self._select_test_splits(self._network.dataset)

    def _assign_test_folds(self) -> np.ndarray:
        """Returns the (N,) fold that tests each example of the pool, or -1."""
        pool = self._trainer.dataset.train
        if self._fold_count > 1:
            return assign_folds(pool, self._fold_count)
        if self._trainer.dataset.has_own_test:
            return np.full(pool.size, -1)
        return np.where(assign_folds(pool, limit_fold_count(pool, _INNER_FOLD_COUNT)) == 0, 0, -1)

    def _select_test_splits(self, dataset: Dataset) -> list[Split]:
        if dataset.has_own_test:
            return [dataset.test]
        return [select_test_examples(dataset.train, self._folds == fold) for fold in range(self._fold_count)]

    @functools.cached_property
    def _validations(self) -> list[list[_Validation]]:
        """The inner folds of each test fold."""
        pool, own_validation = self._network.dataset.train, self._network.dataset.validation
        if own_validation is not None:
            self._holdout_masks["none"] = (np.zeros(pool.size, bool), own_validation)
            return [[_Validation("validation", "none", own_validation)]]
        return [list(self._iterate_validations(pool, fold)) for fold in range(self._fold_count)]

    def _iterate_validations(self, pool: Split, fold: int) -> Iterator[_Validation]:
        is_tested, count = self._folds == fold, self._fold_count
        if count >= _MIN_SHARED_FOLD_COUNT:
            # The other test folds serve as inner folds, the nearest first, so that two folds share each model.
            inner_folds = self._folds
            others = sorted(
                set(range(count)) - {fold}, key=lambda other: min((other - fold) % count, (fold - other) % count)
            )
            holdout_names = {other: "test{}-test{}".format(*sorted((fold, other))) for other in others}
        else:
            inner_folds, train = np.full(pool.size, -1), pool.select(~is_tested)
            inner_count = limit_fold_count(train, _INNER_FOLD_COUNT)
            inner_folds[~is_tested] = assign_folds(train, inner_count)
            holdout_names = {other: f"test{fold}-inner{other}" for other in range(inner_count)}
        example_count = 0
        for other, holdout_name in holdout_names.items():
            split = pool.select(inner_folds == other).stratified_split(_MAX_VALIDATION_EXAMPLES)[0]
            self._holdout_masks.setdefault(holdout_name, (is_tested | (inner_folds == other), split))
            yield _Validation(f"test{fold}-validation{other}", holdout_name, split)
            if (example_count := example_count + split.size) >= _MIN_VALIDATION_EXAMPLES:
                return

    def _train_models(
        self, stage: str, keys: Sequence[tuple[Candidate, str, int]]
    ) -> Iterator[tuple[tuple[Candidate, str, int], BatchedResult]]:
        """Trains a model for each (candidate, name of a holdout, seed)."""
        get_steps, plan = functools.cache(self._trainer.get_steps), self._trainer.plan
        requests = [
            TrainingRequest(get_steps(*candidate), self._get_holdout(name), seed) for candidate, name, seed in keys
        ]
        log_info(f"{stage}: {len(keys):,} models")
        with self._trainer.create_progress(len(keys) * plan.total_steps) as progress:
            for index, model in self._batched_trainer.train(requests):
                progress.advance(plan.total_steps, model.seconds, plan.total_steps * plan.batch_size)
                yield keys[index], model

    def _compute_logits(self, model: BatchedResult, split: Split) -> np.ndarray | None:
        """Returns `None` if the model diverged."""
        if model.variables is None:
            return None
        logits = self._network.evaluator.compute_logits(self._network.parallel.replicate(model.variables), split)
        return logits if np.isfinite(logits).all() else None

    def _read_score(self, trial: Trial) -> Score | None:
        keys = (_make_key(trial.candidate, each.name, trial.seed) for each in self._validations[trial.fold])
        return Score.average([values and Score(*values) for values in map(self._index["scores"].get, keys)])

    def _write_index(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        files.write_json(self._index_path, self._index)

    def _get_path(self, trial: Trial) -> epath.Path:
        spec, rate = trial.candidate
        return self._directory / f"{make_file_name(spec)}-lr{rate}-fold{trial.fold}-seed{trial.seed}.npz"

    def _is_stored(self, trial: Trial) -> bool:
        try:
            return self._get_path(trial).exists() and "record" in files.read_arrays(self._get_path(trial))
        except DamagedFileError:
            return False

    def _write_trial(self, trial: Trial, model: BatchedResult) -> None:
        split, network = self._vector_test_splits[trial.fold], self._network
        arrays: dict[str, Any] = {"test_labels": split.labels}
        arrays |= {} if split.groups is None else {"test_groups": split.groups}
        result: dict[str, Any] | None = None
        if model.variables is not None and (logits := self._compute_logits(model, split)) is not None:
            plan, steps = self._trainer.plan, self._trainer.get_steps(*trial.candidate)
            result = {
                "train_seconds": model.seconds,
                "images_per_second": plan.total_steps * plan.batch_size / model.seconds,
            }
            score = self._read_score(trial._replace(seed=self._tuning_seed)) if self._tune else None
            if score is None or self.has_noisy_validation or is_validation_noisier(score.error, logits, split.labels):
                result |= {"temperature": fit_sampled_temperature(logits, split.labels), "temperature_split": "test"}
            else:
                result |= {"temperature": score.temperature, "temperature_split": "validation"}
            train = self._get_holdout(f"test{trial.fold}").train
            result |= compute_noise_metrics(network.evaluator, network.parallel.replicate(model.variables), train)
            arrays["test_logits"] = logits
            soft_labels = steps.factory.create_method(steps.hyperparameters).soft_labels(model.method_state)
            if soft_labels is not None and trial.seed == self._tuning_seed and trial.fold == 0:
                arrays["soft_labels"] = np.asarray(soft_labels)
        record = {"result": result, "history": model.history if result else []}
        files.write_arrays(self._get_path(trial), arrays | {"record": np.array(json.dumps(record))})

    def _read_run(self, trial: Trial) -> Run:
        read_arrays = functools.partial(files.read_arrays, self._get_path(trial))
        record = json.loads(read_arrays()["record"].item())

        def read_soft_labels(class_indices: Sequence[int]) -> SoftLabels:
            matrix = read_arrays().get("soft_labels")
            return SoftLabels(None if matrix is None else matrix[np.ix_(class_indices, class_indices)], {})

        return Run(
            trial.candidate.method, trial.seed, record["result"], record["history"], read_arrays, read_soft_labels
        )


def _make_key(candidate: Candidate, validation_name: str, seed: int) -> str:
    return f"{candidate.method} lr{candidate.learning_rate} {validation_name} seed{seed}"
