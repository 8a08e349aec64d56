"""Builds what a comparison needs to train one model: its data, its folds, its runner and its learning rates."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from jaxls.comparison.batched_runner import BatchedRunner
from jaxls.comparison.flags import ComparisonConfig
from jaxls.comparison.folds import limit_fold_count
from jaxls.comparison.tuning import RateGrid
from jaxls.comparison.workdir_runner import WorkdirRunner, split_pool
from jaxls.config import Config
from jaxls.data.dataset import Dataset
from jaxls.data.prepare import DataConfig, prepare_dataset
from jaxls.errors import InputError
from jaxls.models.registry import find_model_family
from jaxls.runtime.distributed import find_devices
from jaxls.storage.schema import ComparisonDescription, Origin
from jaxls.training.trainer import Trainer

_DEFAULT_FOLD_COUNT = 5
_MAX_CROSS_VALIDATED_EXAMPLES = 20_000
# The flags that need an ordinary run.
_WORKDIR_FLAGS = ("mixup", "cutmix", "period_steps", "teacher", "ensemble_size", "tracker", "stream", "profile_steps")


class ModelSetup(NamedTuple):
    """One model of a comparison. All its models have the same data and folds."""

    config: Config
    runner: BatchedRunner | WorkdirRunner
    trainer: Trainer  # of the first fold, or of the pool if `runner` is batched
    grid: RateGrid


class SetupFactory:
    """Loads the data of `config` once for all models, as the `stored` comparison did. `arrays` replace its dataset."""

    def __init__(
        self,
        config: Config,
        flags: ComparisonConfig,
        stored: ComparisonDescription | None,
        arrays: Mapping[str, Any] | None,
        *,
        tune: bool,
    ) -> None:
        self._config, self._flags, self._arrays, self._tune = config, flags, arrays, tune
        self._origin = stored.origin if stored else Origin()
        self._fold_count = stored.folds if stored else flags.folds
        has_folds = (self._fold_count or 1) > 1
        self._is_batched = _can_batch(config) and not self._origin.legacy and (tune or has_folds)
        self._uses_pool = self._is_batched or has_folds

    @functools.cached_property
    def pool(self) -> Dataset:
        """The data with nothing held out of the source's training split."""
        return self._load_dataset(pool=True)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The data before it is divided into folds."""
        return self.pool if self._uses_pool else self._load_dataset(pool=False)

    def create_setup(self, config: Config, directory: epath.Path, specs: Sequence[str]) -> ModelSetup:
        """Returns the setup of the model in `config`, which trains the methods `specs` in `directory`."""
        dataset, devices, fold_count = self.dataset, find_devices(config.accelerator), self._fold_count
        if dataset.has_own_test and (fold_count or 1) > 1:
            raise InputError(f"--folds={fold_count} requires data without a test or validation split of its own")
        batch_size = self._origin.batch_size if config.batch_size == self._config.batch_size else None
        if self._is_batched:
            is_small = not dataset.has_own_test and dataset.train.size <= _MAX_CROSS_VALIDATED_EXAMPLES
            fold_count = fold_count or (limit_fold_count(dataset.train, _DEFAULT_FOLD_COUNT) if is_small else 1)
            trainer = Trainer(config, dataset, devices[:1], stored_batch_size=batch_size)
            runner = BatchedRunner(config, trainer, directory, fold_count, tune=self._tune)
            return ModelSetup(config, runner, trainer, self._create_grid(config))
        datasets = [dataset]
        if self._uses_pool:
            datasets = split_pool(dataset, fold_count or 1, config.validation_fraction)
            batch_size = None  # each fold has its own, which its runs store
        trainers = [Trainer(config, each, devices, stored_batch_size=batch_size, specs=specs) for each in datasets]
        workdir_runner = WorkdirRunner(config, trainers, directory, names_rates=self._tune)
        return ModelSetup(config, workdir_runner, trainers[0], self._create_grid(config))

    def _load_dataset(self, *, pool: bool) -> Dataset:
        config, origin = self._config.select(DataConfig), self._origin
        return prepare_dataset(config, legacy=origin.legacy, pool=pool, arrays=self._arrays, rules=origin.rules)

    def _create_grid(self, config: Config) -> RateGrid:
        rates, rate = self._flags.list_rates(), config.learning_rate
        assert rate is not None
        if len(rates) > 1:
            return RateGrid(rates, rates)
        if self._tune and not rate:
            raise InputError("tuning requires a --learning_rate above 0")
        return RateGrid.from_start(rate, snap=self._is_batched) if self._tune else RateGrid([rate], [rate])


def _can_batch(config: Config) -> bool:
    is_head = config.freeze_backbone or find_model_family(config.model).input_kinds == ("vector",)
    needs_workdir = config.get_metric_flags() or any(getattr(config, name) for name in _WORKDIR_FLAGS)
    return is_head and not needs_workdir and config.keep_fractions == "1" and jax.process_count() == 1
