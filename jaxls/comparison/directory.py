"""Names a comparison's directory, and checks what it holds against the flags."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from etils import epath

from jaxls import files
from jaxls.comparison.flags import ComparisonConfig
from jaxls.config import Config, slugify_name
from jaxls.errors import InputError
from jaxls.storage.schema import ComparisonDescription
from jaxls.storage.workdir import check_settings_match, read_description

_SWEPT_FIELDS = ("smoothing", "seed")


def find_directory(config: Config, alternatives: Sequence[Config] = ()) -> epath.Path:
    """Returns `--workdir`, or else a name made from the settings and the models of `config` and its `alternatives`."""
    if config.workdir:
        return files.resolve_path(config.workdir)
    digest = dataclasses.replace(config, seed=0).compute_digest()
    single_model, all_models = (
        files.resolve_path(f"runs/compare-{slugify_name(config.dataset)}-{models}-{digest}")
        for models in (slugify_name(config.model), "_".join(slugify_name(c.model) for c in (config, *alternatives)))
    )
    # A comparison from before models were chosen has the first name, and the same command must find it.
    stored = read_directory(single_model) if alternatives and (single_model / "comparison.json").exists() else None
    return single_model if stored and stored.rules.table_version == 1 else all_models


def get_shared_settings(config: Config) -> dict[str, Any]:
    """Returns the recipe flags that all runs of one model have in common."""
    return {name: value for name, value in config.get_fields("recipe").items() if name not in _SWEPT_FIELDS}


def read_directory(directory: epath.Path) -> ComparisonDescription | None:
    """Returns the stored description, if any, and rejects a directory with files that would be overwritten."""
    if (directory / "comparison.json").exists():
        return read_description(ComparisonDescription, directory / "comparison.json")
    for name in ("summary.json", "summary.csv", "report.html", "test_predictions.csv", "run.json", "best", "trials"):
        if (directory / name).exists():
            raise InputError(f"{directory / name} exists but is not from a comparison; choose another --workdir")
    return None


def check_stored_settings(
    directory: epath.Path,
    stored: ComparisonDescription,
    configs: Sequence[Config],
    flags: ComparisonConfig,
    *,
    tune: bool,
) -> None:
    """Raises `InputError` unless `configs`, one for each model, and `flags` continue the `stored` comparison."""
    for index, config in enumerate(configs):
        settings = get_shared_settings(config)
        if tune:  # each tuned run is stored under its own rate
            del settings["learning_rate"]
        description = dataclasses.replace(stored, settings=stored.alternatives[config.model]) if index else stored
        check_settings_match(directory, settings, Config.get_defaults(), description)
    difference = ""
    if tune and len(configs) <= len(stored.alternatives):
        difference = f"--model is {configs[0].model} here and chosen on validation data there"
    if flags.folds not in (None, stored.folds):
        difference = f"--folds is {flags.folds} here and {stored.folds} there"
    if difference:
        raise InputError(f"{directory} holds other settings: {difference}. Choose another --workdir")
