"""Builds configs from flags, with the defaults that depend on the command and on the data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxls.comparison.flags import ComparisonConfig
from jaxls.comparison.tuning import snap_rate
from jaxls.config import Config
from jaxls.data.dataset import Dataset
from jaxls.data.sources.registry import find_input_kind, load_dataset
from jaxls.runtime.console import log_info

_COMPARISON_DEFAULTS = {"validation_fraction": 0.1}
_VECTOR_DEFAULTS: dict[str, Any] = {"model": "linear", "optimizer": "adamw"}
_MIN_VECTOR_EPOCHS, _MIN_VECTOR_STEPS = 10, 100
# Adam moves every weight by about the rate, so a logit moves by the rate times the number of features.
_RATE_TIMES_FEATURES = 0.5
_MAX_LINEAR_RATE, _MAX_RATE = 0.1, 0.01


def create_config(values: Mapping[str, Any], dataset: Dataset | None = None) -> Config:
    """Returns the config with the flags in `values`. `dataset` replaces that of `--dataset`."""
    config = _apply_input_defaults(values, dataset)
    if values.get("keep_fractions") == "auto" and config.keep_fractions == "1":
        log_info("Data pruning is off, since this is not CIFAR-10 with its own labels; --keep_fractions turns it on.")
    return config


def _apply_input_defaults(values: Mapping[str, Any], dataset: Dataset | None) -> Config:
    kind = (
        dataset.train.input_spec.kind
        if dataset
        else find_input_kind(values.get("dataset", Config.dataset), values.get("file_column"))
    )
    if kind != "vector":
        return Config(**values)
    values = _VECTOR_DEFAULTS | dict(values)
    config = Config(
        **{name: value for name, value in values.items() if name != "ensemble_size"}
    )  # that needs the epochs
    dataset = dataset or load_dataset(
        config.dataset, config.data_dir, label_column=config.label_column, file_column=config.file_column
    )
    return Config(**_select_vector_schedule(config, dataset) | values)


def create_comparison_configs(
    values: Mapping[str, Any], dataset: Dataset | None = None
) -> tuple[Config, ComparisonConfig]:
    """Like `create_config`, for the flags of a comparison. It ignores `--smoothing`."""
    names = {field.name for field in dataclasses.fields(ComparisonConfig)}
    flags = ComparisonConfig(**{name: value for name, value in values.items() if name in names})
    run_values = {name: value for name, value in values.items() if name not in {*names, "smoothing"}}
    if rates := flags.list_rates():
        run_values["learning_rate"] = rates[len(rates) // 2]
    return create_config(_COMPARISON_DEFAULTS | run_values, dataset), flags


def _select_vector_schedule(config: Config, dataset: Dataset) -> dict[str, Any]:
    steps_per_epoch = max(1, (config.train_examples or dataset.train.size) // config.batch_size)
    schedule: dict[str, Any] = {"epochs": max(_MIN_VECTOR_EPOCHS, math.ceil(_MIN_VECTOR_STEPS / steps_per_epoch))}
    if config.optimizer == "adamw":
        max_rate = _MAX_LINEAR_RATE if config.model == "linear" else _MAX_RATE
        schedule["learning_rate"] = snap_rate(min(_RATE_TIMES_FEATURES / dataset.train.input_spec.shape[0], max_rate))
    return schedule
