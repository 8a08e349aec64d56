"""Takes a comparison to completion: it tunes each method, tests it with every seed, and trains the best."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from jaxls import files
from jaxls.comparison.batched_runner import BatchedRunner
from jaxls.comparison.best import train_best
from jaxls.comparison.directory import check_stored_settings, find_directory, get_shared_settings, read_directory
from jaxls.comparison.flags import ComparisonConfig, Entry, parse_entries
from jaxls.comparison.folds import concatenate_splits, merge_runs
from jaxls.comparison.model_choice import choose_models, tune_chosen_models
from jaxls.comparison.results import Candidate, ComparisonResults, ModelChoice, Run, Tuning
from jaxls.comparison.setups import ModelSetup, SetupFactory
from jaxls.comparison.summary import Analysis, analyze_comparison
from jaxls.comparison.trials import Runner, Trial
from jaxls.comparison.tuning import list_candidates
from jaxls.comparison.workdir_runner import WorkdirRunner
from jaxls.config import Config, slugify_name
from jaxls.data.groups import count_shared_examples
from jaxls.data.sources.registry import list_dataset_names
from jaxls.errors import InputError
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import is_primary_host, sync_hosts
from jaxls.settings import format_flag_file
from jaxls.storage.schema import ComparisonDescription, encode_record, resolve_legacy_defaults
from jaxls.storage.workdir import lock_directory


def run_comparison[Report](
    config: Config,
    flags: ComparisonConfig,
    write_report: Callable[[epath.Path, Analysis], Report],
    arrays: Mapping[str, Any] | None = None,
    alternatives: Sequence[Config] = (),
) -> tuple[Analysis, Report | None]:
    """Trains whatever is not stored yet.

    Args:
        config: The flags of the runs.
        flags: Those of the comparison.
        write_report: Takes the directory and the results. The primary host calls it in a thread while best/ trains.
        arrays: Replace the dataset.
        alternatives: Like `config`, with other models. A new, tuned comparison chooses its model on validation data.

    Returns:
        The results, and what `write_report` returned, if this host has called it.
    """
    return _Comparison(config, flags, arrays, () if flags.tune is False else alternatives).run(write_report)


class _Comparison:
    """Its constructor checks the input, and writes nothing."""

    def __init__(
        self, config: Config, flags: ComparisonConfig, arrays: Mapping[str, Any] | None, alternatives: Sequence[Config]
    ) -> None:
        self._config, self._flags, self.directory = config, flags, find_directory(config, alternatives)
        stored = read_directory(self.directory)
        self._tune = flags.tune if flags.tune is not None else not stored or stored.tune or len(flags.list_rates()) > 1
        self._entries = parse_entries(flags, tune=self._tune)
        self._seeds = range(config.seed, config.seed + flags.seeds)
        self._alternative_settings = {each.model: get_shared_settings(each) for each in alternatives}
        if stored:
            self._alternative_settings = stored.alternatives
            alternatives = [each for each in alternatives if self._tune and each.model in stored.alternatives]
            check_stored_settings(self.directory, stored, [config, *alternatives], flags, tune=self._tune)
        self._factory = SetupFactory(config, flags, stored, arrays, tune=self._tune)
        specs = [spec for entry in self._entries for spec in entry.specs]
        self._first = self._factory.create_setup(config, self.directory, specs)
        self._setups = {config.model: self._first} | {
            each.model: self._factory.create_setup(each, self.directory / slugify_name(each.model), specs)
            for each in alternatives
        }
        self._fold_count = len(self._first.runner.test_splits)
        # Without tuning or folds, each listed option value trains with every seed.
        self._uses_search = self._tune or (self._fold_count > 1 and any(len(e.specs) > 1 for e in self._entries))
        for setup in self._setups.values():
            self._check_setup(setup, specs)

    def run[Report](self, write_report: Callable[[epath.Path, Analysis], Report]) -> tuple[Analysis, Report | None]:
        hint = "" if self._config.workdir else " (named after the settings; --workdir sets another)"
        log_info(f"Workdir: {self.directory}{hint}")
        log_info(self._factory.dataset.describe())
        log_info(self._describe_cost())
        sync_hosts()  # every host must have read the directory before the primary host writes to it
        with lock_directory(self.directory), ThreadPoolExecutor(1) as thread:
            if is_primary_host():
                settings, origin = get_shared_settings(self._config), self._first.trainer.origin
                description = ComparisonDescription(
                    settings, *origin, self._tune, self._fold_count, self._alternative_settings
                )
                files.write_json(self.directory / "comparison.json", encode_record(description))
            choice, tunings = choose_models(self._setups, self._entries[0]), {}
            if self._uses_search:
                tunings = tune_chosen_models(self._setups, choice, self._entries, self._flags.metric)
            analysis = analyze_comparison(self._collect_results(choice, self._test_entries(choice, tunings), tunings))
            report = thread.submit(write_report, self.directory, analysis) if is_primary_host() else None
            if best := analysis.summary["best"]:
                self._train_best(self._setups[choice.selected], Candidate(best["method"], best["learning_rate"]))
        return analysis, report.result() if report else None

    def _check_setup(self, setup: ModelSetup, specs: Sequence[str]) -> None:
        needs_validation = self._tune or any(len(entry.specs) > 1 for entry in self._entries)
        if needs_validation and isinstance(setup.runner, WorkdirRunner) and setup.trainer.dataset.validation is None:
            purpose = "tuning" if self._tune else "choosing among an option's values"
            advice = ", or add --notune" if self._tune else ""
            raise InputError(f"{purpose} needs a validation split; set --validation_fraction{advice}")
        for spec in specs:
            dataclasses.replace(setup.config, smoothing=spec)  # checks the method against the other flags
            setup.trainer.compute_fingerprints(spec)  # checks it against the data
        candidates = dict.fromkeys(each for entry in self._entries for each in list_candidates(entry, setup.grid))
        trials = itertools.product(candidates, range(self._fold_count), self._seeds)
        setup.runner.check_trials(itertools.starmap(Trial, trials))

    def _describe_cost(self) -> str:
        each_run = f"{' or '.join(self._setups)} on {self._first.trainer.describe()}"
        if isinstance(self._first.runner, BatchedRunner):
            folds = f"{self._fold_count}-fold cross-validation of " if self._fold_count > 1 else ""
            return f"{folds or 'Comparing '}{len(self._entries)} methods. Each model is {each_run}"
        spec_count = self._fold_count * sum(len(entry.specs) for entry in self._entries)
        counts = {"to test": spec_count * len(self._seeds)}
        if self._uses_search:
            strength_count = 2 * self._fold_count * sum(entry.tunes_strength for entry in self._entries)
            searched_count = spec_count + self._fold_count * (len(self._setups) - 1)
            counts = {"to tune": searched_count * len(self._first.grid.initial) + strength_count}
            counts["to test"] = len(self._entries) * self._fold_count * (len(self._seeds) - 1)
        counts |= {"for best/": 1} if self._flags.best else {}
        details = ", ".join(f"{count:,} {purpose}" for purpose, count in counts.items())
        text = f"This takes {'at least ' * self._tune}{sum(counts.values()):,} runs ({details}), each of {each_run}."
        return (
            text + " Tuning adds runs while a best value lies at the edge of its grid; --notune skips it." * self._tune
        )

    def _test_entries(self, choice: ModelChoice, tunings: Mapping[str, Tuning]) -> dict[str, list[Run]]:
        def list_choices(entry: Entry) -> list[Sequence[Candidate]]:
            if tunings:
                return [tunings[entry.text].fold_choices]
            return [[Candidate(spec, self._first.grid.initial[0])] * self._fold_count for spec in entry.specs]

        plans = [(entry, each, seed) for entry in self._entries for each in list_choices(entry) for seed in self._seeds]
        runners = [self._setups[model].runner for model in choice.fold_models]
        runs = _test_on_folds(runners, [(choices, seed) for _, choices, seed in plans])
        return {
            entry.text: [run for (other, *_), run in zip(plans, runs, strict=True) if other is entry]
            for entry in self._entries
        }

    def _collect_results(
        self, choice: ModelChoice, entries: dict[str, list[Run]], tunings: dict[str, Tuning]
    ) -> ComparisonResults:
        config, runner, trainer, _ = self._setups[choice.selected]
        # What differs between the models is a default of each, and is left out so that these flags choose again.
        settings = [get_shared_settings(setup.config) for setup in self._setups.values()]
        flags = {name: value for name, value in settings[0].items() if all(each[name] == value for each in settings)}
        flags |= config.get_metric_flags() | {"seed": config.seed}
        flags |= {name: value for name, value in dataclasses.asdict(self._flags).items() if value is not None}
        flags |= {"tune": self._tune, "folds": self._fold_count}
        dataset = trainer.dataset
        return ComparisonResults(
            entries=entries,
            class_names=dataset.class_names,
            title=f"{config.model.rpartition('/')[2]} on {config.dataset.rpartition('/')[2]}",
            flags=format_flag_file(resolve_legacy_defaults(flags) if dataset.legacy else flags),
            hardware=trainer.describe_hardware(),
            noisy_held_out=config.dataset not in list_dataset_names(),
            noisy_validation=runner.has_noisy_validation,
            workdir=str(self.directory),
            tunings=tunings,
            learning_rate=None if self._tune else config.learning_rate,
            fold_count=self._fold_count,
            metric=self._flags.metric,
            equivalence_margin=self._flags.equivalence_margin,
            trains_best=self._flags.best,
            has_own_test=dataset.has_own_test,
            has_learned_features=not config.freeze_backbone and config.model != "linear",
            example_names=[name for split in runner.test_splits for name in split.get_names()],
            model_choice=choice,
            test_groups=concatenate_splits(runner.test_splits).groups,
            shared_group_counts=count_shared_examples(self._factory.dataset.splits),
        )

    def _train_best(self, setup: ModelSetup, candidate: Candidate) -> None:
        config = dataclasses.replace(setup.config, smoothing=candidate.method, learning_rate=candidate.learning_rate)
        pool, test_estimate = self._factory.pool, None
        if not pool.has_own_test:
            (run,) = _test_on_folds([setup.runner] * self._fold_count, [([candidate] * self._fold_count, config.seed)])
            if run.result is None:
                raise InputError(f"{candidate.method} diverged at rate {candidate.learning_rate:g}; try a lower one")
            # A table's features depend on the rows that they were fitted on, so the pool's store serves both splits.
            test = dataclasses.replace(concatenate_splits(setup.runner.test_splits), store=pool.train.store)
            pool = pool.replace(test=test)
            test_estimate = np.asarray(run.read_predictions()["test_logits"])
        train_best(config, self.directory, pool, test_estimate)


def _test_on_folds(runners: Sequence[Runner], plans: Sequence[tuple[Sequence[Candidate], int]]) -> list[Run]:
    """Takes each fold's runner. Returns a run over all folds for each plan: each fold's candidate, and a seed."""
    trials = [Trial(each, fold, seed) for choices, seed in plans for fold, each in enumerate(choices)]
    runs: dict[Trial, Run] = {}
    for runner in dict.fromkeys(runners):
        own_trials = [trial for trial in trials if runners[trial.fold] is runner]
        runs.update(zip(own_trials, runner.test(own_trials), strict=True))
    return [
        merge_runs([runs[trial] for trial in each]) for each in itertools.batched(trials, len(runners), strict=True)
    ]
