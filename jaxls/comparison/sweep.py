"""Takes a comparison to completion: it tunes each method, tests it with every seed, and trains the best."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxls import files
from jaxls.comparison.batched_runner import BatchedRunner
from jaxls.comparison.best import train_best
from jaxls.comparison.flags import ComparisonConfig, Entry, parse_entries
from jaxls.comparison.folds import concatenate_splits, merge_runs
from jaxls.comparison.results import Candidate, ComparisonResults, Run, Tuning
from jaxls.comparison.summary import Analysis, analyze_comparison
from jaxls.comparison.trials import Runner, Trial
from jaxls.comparison.tuning import RateGrid, list_candidates, tune_entries
from jaxls.comparison.workdir_runner import WorkdirRunner, split_pool
from jaxls.config import Config, slugify_name
from jaxls.data.dataset import Dataset
from jaxls.data.prepare import DataConfig, prepare_dataset
from jaxls.data.sources.registry import list_dataset_names
from jaxls.errors import InputError
from jaxls.models.registry import find_model_family
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import find_devices, is_primary_host, sync_hosts
from jaxls.settings import format_flag_file
from jaxls.storage.schema import ComparisonDescription, encode_record, resolve_legacy_defaults
from jaxls.storage.workdir import check_settings_match, lock_directory, read_description
from jaxls.training.trainer import Trainer

_SWEPT_FIELDS = ("smoothing", "seed")
_DEFAULT_FOLD_COUNT = 5
_MAX_CROSS_VALIDATED_EXAMPLES = 20_000
# The flags that need an ordinary run.
_WORKDIR_FLAGS = ("mixup", "cutmix", "period_steps", "teacher", "ensemble_size", "tracker", "stream", "profile_steps")


def run_comparison[Report](
    config: Config,
    flags: ComparisonConfig,
    write_report: Callable[[epath.Path, Analysis], Report],
    arrays: Mapping[str, Any] | None = None,
) -> tuple[Analysis, Report | None]:
    """Trains whatever is not stored yet.

    Args:
        config: The flags of the runs.
        flags: Those of the comparison.
        write_report: Takes the directory and the results. The primary host calls it in a thread while best/ trains.
        arrays: Replace the dataset.

    Returns:
        The results, and what `write_report` returned, if this host has called it.
    """
    digest = dataclasses.replace(config, seed=0).compute_digest()
    default_directory = f"runs/compare-{slugify_name(config.dataset)}-{slugify_name(config.model)}-{digest}"
    comparison = _Comparison(config, flags, files.resolve_path(config.workdir or default_directory), arrays)
    return comparison.run(write_report)


class _Comparison:
    """Its constructor checks the input, and writes nothing."""

    def __init__(
        self, config: Config, flags: ComparisonConfig, directory: epath.Path, arrays: Mapping[str, Any] | None
    ) -> None:
        self._config, self._flags, self.directory, self._arrays = config, flags, directory, arrays
        stored = _read_directory(directory)
        self._legacy = bool(stored and stored.legacy)
        self._tune = flags.tune if flags.tune is not None else not stored or stored.tune or len(flags.list_rates()) > 1
        self._entries = parse_entries(flags, tune=self._tune)
        self._seeds = range(config.seed, config.seed + flags.seeds)
        if stored:
            _check_stored_settings(directory, stored, config, flags, tune=self._tune)
        self._pool: Dataset | None = None
        self._runner, self._trainer = self._create_runner(stored.folds if stored else flags.folds, stored)
        self._fold_count = len(self._runner.test_splits)
        # Without tuning or folds, each listed option value trains with every seed.
        self._uses_search = self._tune or (self._fold_count > 1 and any(len(e.specs) > 1 for e in self._entries))
        self._grid = self._create_grid()
        needs_validation = self._tune or any(len(entry.specs) > 1 for entry in self._entries)
        if needs_validation and isinstance(self._runner, WorkdirRunner) and self._trainer.dataset.validation is None:
            purpose = "tuning" if self._tune else "choosing among an option's values"
            advice = ", or add --notune" if self._tune else ""
            raise InputError(f"{purpose} needs a validation split; set --validation_fraction{advice}")
        for spec in (spec for entry in self._entries for spec in entry.specs):
            dataclasses.replace(config, smoothing=spec)  # checks the method against the other flags
            self._trainer.compute_fingerprints(spec)  # checks it against the data
        candidates = dict.fromkeys(each for entry in self._entries for each in list_candidates(entry, self._grid))
        trials = itertools.product(candidates, range(self._fold_count), self._seeds)
        self._runner.check_trials(itertools.starmap(Trial, trials))

    def run[Report](self, write_report: Callable[[epath.Path, Analysis], Report]) -> tuple[Analysis, Report | None]:
        hint = "" if self._config.workdir else " (named after the settings; --workdir sets another)"
        log_info(f"Workdir: {self.directory}{hint}")
        log_info((self._pool or self._trainer.dataset).describe())
        log_info(self._describe_cost())
        sync_hosts()  # every host must have read the directory before the primary host writes to it
        with lock_directory(self.directory), ThreadPoolExecutor(1) as thread:
            if is_primary_host():
                settings, origin = _get_shared_settings(self._config), self._trainer.origin
                description = ComparisonDescription(settings, *origin, tune=self._tune, folds=self._fold_count)
                files.write_json(self.directory / "comparison.json", encode_record(description))
            tunings = self._tune_entries() if self._uses_search else {}
            analysis = analyze_comparison(self._collect_results(self._test_entries(tunings), tunings))
            report = thread.submit(write_report, self.directory, analysis) if is_primary_host() else None
            if best := analysis.summary["best"]:
                self._train_best(Candidate(best["method"], best["learning_rate"]))
        return analysis, report.result() if report else None

    def _load_dataset(self, *, pool: bool) -> Dataset:
        return prepare_dataset(self._config.select(DataConfig), legacy=self._legacy, pool=pool, arrays=self._arrays)

    def _create_runner(
        self, fold_count: int | None, stored: ComparisonDescription | None
    ) -> tuple[BatchedRunner | WorkdirRunner, Trainer]:
        config, devices, batch_size = self._config, find_devices(self._config.accelerator), stored and stored.batch_size
        is_batched = _can_batch(config) and not self._legacy and (self._tune or (fold_count or 1) > 1)
        if is_batched or (fold_count or 1) > 1:
            self._pool = pool = self._load_dataset(pool=True)
            if pool.has_own_test and (fold_count or 1) > 1:
                raise InputError(f"--folds={fold_count} requires data without a test or validation split of its own")
            if is_batched:
                is_small = not pool.has_own_test and pool.train.size <= _MAX_CROSS_VALIDATED_EXAMPLES
                fold_count = fold_count or (_DEFAULT_FOLD_COUNT if is_small else 1)
                trainer = Trainer(config, pool, devices[:1], stored_batch_size=batch_size or None)
                return BatchedRunner(config, trainer, self.directory, fold_count, tune=self._tune), trainer
            datasets = split_pool(pool, fold_count or 1, config.validation_fraction)
            batch_size = None  # each fold has its own, which its runs store
        else:
            datasets = [self._load_dataset(pool=False)]
        specs = [spec for entry in self._entries for spec in entry.specs]
        trainers = [
            Trainer(config, dataset, devices, stored_batch_size=batch_size or None, specs=specs) for dataset in datasets
        ]
        return WorkdirRunner(config, trainers, self.directory, names_rates=self._tune), trainers[0]

    def _create_grid(self) -> RateGrid:
        rates, rate = self._flags.list_rates(), self._config.learning_rate
        assert rate is not None
        if len(rates) > 1:
            return RateGrid(rates, rates)
        if self._tune and not rate:
            raise InputError("tuning requires a --learning_rate above 0")
        is_batched = isinstance(self._runner, BatchedRunner)
        return RateGrid.from_start(rate, snap=is_batched) if self._tune else RateGrid([rate], [rate])

    def _describe_cost(self) -> str:
        each_run = f"{self._config.model} on {self._trainer.describe()}"
        if isinstance(self._runner, BatchedRunner):
            folds = f"{self._fold_count}-fold cross-validation of " if self._fold_count > 1 else ""
            return f"{folds or 'Comparing '}{len(self._entries)} methods. Each model is {each_run}"
        spec_count = self._fold_count * sum(len(entry.specs) for entry in self._entries)
        counts = {"to test": spec_count * len(self._seeds)}
        if self._uses_search:
            strength_count = 2 * self._fold_count * sum(entry.tunes_strength for entry in self._entries)
            counts = {"to tune": spec_count * len(self._grid.initial) + strength_count}
            counts["to test"] = len(self._entries) * self._fold_count * (len(self._seeds) - 1)
        counts |= {"for best/": 1} if self._flags.best else {}
        details = ", ".join(f"{count:,} {purpose}" for purpose, count in counts.items())
        text = f"This takes {'at least ' * self._tune}{sum(counts.values()):,} runs ({details}), each of {each_run}."
        return (
            text + " Tuning adds runs while a best value lies at the edge of its grid; --notune skips it." * self._tune
        )

    def _tune_entries(self) -> dict[str, Tuning]:
        def validate(requests: list[tuple[Candidate, int]]) -> Any:
            return self._runner.validate([Trial(candidate, fold, self._config.seed) for candidate, fold in requests])

        return tune_entries(self._entries, self._grid, self._fold_count, self._flags.metric, validate)

    def _test_entries(self, tunings: Mapping[str, Tuning]) -> dict[str, list[Run]]:
        def list_choices(entry: Entry) -> list[Sequence[Candidate]]:
            if tunings:
                return [tunings[entry.text].fold_choices]
            return [[Candidate(spec, self._grid.initial[0])] * self._fold_count for spec in entry.specs]

        plans = [(entry, each, seed) for entry in self._entries for each in list_choices(entry) for seed in self._seeds]
        runs = _test_on_folds(self._runner, [(choices, seed) for _, choices, seed in plans])
        return {
            entry.text: [run for (other, *_), run in zip(plans, runs, strict=True) if other is entry]
            for entry in self._entries
        }

    def _collect_results(self, entries: dict[str, list[Run]], tunings: dict[str, Tuning]) -> ComparisonResults:
        config, dataset = self._config, self._trainer.dataset
        flags = _get_shared_settings(config) | config.get_metric_flags() | {"seed": config.seed}
        flags |= {name: value for name, value in dataclasses.asdict(self._flags).items() if value is not None}
        flags |= {"tune": self._tune, "folds": self._fold_count}
        return ComparisonResults(
            entries=entries,
            class_names=dataset.class_names,
            title=f"{config.model.rpartition('/')[2]} on {config.dataset.rpartition('/')[2]}",
            flags=format_flag_file(resolve_legacy_defaults(flags) if dataset.legacy else flags),
            hardware=self._trainer.describe_hardware(),
            noisy_held_out=config.dataset not in list_dataset_names(),
            noisy_validation=self._runner.has_noisy_validation,
            workdir=str(self.directory),
            tunings=tunings,
            learning_rate=None if self._tune else config.learning_rate,
            fold_count=self._fold_count,
            metric=self._flags.metric,
            equivalence_margin=self._flags.equivalence_margin,
            trains_best=self._flags.best,
            has_own_test=dataset.has_own_test,
            has_learned_features=not config.freeze_backbone and config.model != "linear",
            example_names=[name for split in self._runner.test_splits for name in split.get_names()],
        )

    def _train_best(self, candidate: Candidate) -> None:
        config = dataclasses.replace(self._config, smoothing=candidate.method, learning_rate=candidate.learning_rate)
        pool, test_estimate = self._pool or self._load_dataset(pool=True), None
        if not pool.has_own_test:
            (run,) = _test_on_folds(self._runner, [([candidate] * self._fold_count, config.seed)])
            if run.result is None:
                raise InputError(f"{candidate.method} diverged at rate {candidate.learning_rate:g}; try a lower one")
            # A table's features depend on the rows that they were fitted on, so the pool's store serves both splits.
            test = dataclasses.replace(concatenate_splits(self._runner.test_splits), store=pool.train.store)
            pool = pool.replace(test=test)
            test_estimate = np.asarray(run.read_predictions()["test_logits"])
        train_best(config, self.directory, pool, test_estimate)


def _test_on_folds(runner: Runner, plans: Sequence[tuple[Sequence[Candidate], int]]) -> list[Run]:
    """Returns a run over all folds for each plan, which is each fold's candidate and a seed."""
    trials = [Trial(each, fold, seed) for choices, seed in plans for fold, each in enumerate(choices)]
    return list(map(merge_runs, itertools.batched(runner.test(trials), len(runner.test_splits), strict=True)))


def _can_batch(config: Config) -> bool:
    is_head = config.freeze_backbone or find_model_family(config.model).input_kinds == ("vector",)
    needs_workdir = config.get_metric_flags() or any(getattr(config, name) for name in _WORKDIR_FLAGS)
    return is_head and not needs_workdir and config.keep_fractions == "1" and jax.process_count() == 1


def _get_shared_settings(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.get_fields("recipe").items() if name not in _SWEPT_FIELDS}


def _read_directory(directory: epath.Path) -> ComparisonDescription | None:
    """Returns the stored description, if any, and rejects a directory with files that would be overwritten."""
    if (directory / "comparison.json").exists():
        return read_description(ComparisonDescription, directory / "comparison.json")
    for name in ("summary.json", "summary.csv", "report.html", "test_predictions.csv", "run.json", "best", "trials"):
        if (directory / name).exists():
            raise InputError(f"{directory / name} exists but is not from a comparison; choose another --workdir")
    return None


def _check_stored_settings(
    directory: epath.Path, stored: ComparisonDescription, config: Config, flags: ComparisonConfig, *, tune: bool
) -> None:
    settings = _get_shared_settings(config)
    if tune:  # each tuned run is stored under its own rate
        del settings["learning_rate"]
    check_settings_match(directory, settings, Config.get_defaults(), stored)
    if flags.folds not in (None, stored.folds):
        raise InputError(
            f"{directory} holds other settings: --folds is {flags.folds} here and {stored.folds} there. "
            "Choose another --workdir"
        )
