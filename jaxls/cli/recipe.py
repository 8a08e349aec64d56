"""Builds configs from flags, with the defaults that depend on the command and on the data."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxls.cli.stored_rules import find_rules
from jaxls.comparison.directory import find_directory
from jaxls.comparison.flags import ComparisonConfig
from jaxls.comparison.tuning import snap_rate
from jaxls.config import Config, slugify_name
from jaxls.data.dataset import Dataset
from jaxls.data.prepare import DataConfig, load_configured_dataset
from jaxls.data.rules import DataRules
from jaxls.data.sources.registry import find_input_kind
from jaxls.data.vector_encoding import find_embedding_columns, fit_encoding
from jaxls.runtime.console import log_info

_COMPARISON_DEFAULTS = {"validation_fraction": 0.1}
_MIN_VECTOR_EPOCHS, _MIN_VECTOR_STEPS = 10, 100
# Adam moves every weight by about the rate, so a logit moves by the rate times the number of features.
_RATE_TIMES_FEATURES = 0.5
_MAX_LINEAR_RATE, _MAX_RATE = 0.1, 0.01
# A table trains with SGD, since Adam would move the weight of a rare category as far as that of a common one.
_TABLE_RECIPES: dict[str, dict[str, Any]] = {
    "linear": {"epochs": 10, "learning_rate": 0.32},
    "mlp": {"epochs": 20, "learning_rate": 0.1, "width": 0.25},
}
_MIN_TABLE_STEPS, _MAX_TABLE_EPOCHS = 300, 100
_TABLE_PENALTY = 4  # the weight decay times the number of examples, which is 1 / C in scikit-learn
_MAX_STABLE_VARIANCE = 16  # along any direction of the features; more lowers the rate in proportion
_SAMPLE_SIZE = 1000
_MAX_SAMPLE_VALUES = 1 << 21


def create_config(values: Mapping[str, Any], dataset: Dataset | None = None) -> Config:
    """Returns the config with the flags in `values`. `dataset` replaces that of `--dataset`."""
    return _resolve_config(values, dataset, is_comparison=False)


def create_comparison_configs(
    values: Mapping[str, Any], dataset: Dataset | None = None
) -> tuple[Config, ComparisonConfig]:
    """Like `create_config`, for the flags of a comparison. It ignores `--smoothing`."""
    run_values, flags = _separate_flags(values)
    return _resolve_config(run_values, dataset, is_comparison=True), flags


def create_alternative_configs(values: Mapping[str, Any], dataset: Dataset | None = None) -> tuple[Config, ...]:
    """Returns the configs of the other models that a comparison chooses from: `mlp`, for a table without `--model`."""
    if "model" in values:
        return ()
    run_values, _ = _separate_flags(values)
    dataset = dataset or _load_vectors(run_values, is_comparison=True)
    if dataset is None or _sample_table(dataset) is None:
        return ()
    return (_apply_defaults(run_values | {"model": "mlp"}, dataset),)


def _resolve_config(values: Mapping[str, Any], dataset: Dataset | None, *, is_comparison: bool) -> Config:
    config = _apply_defaults(values, dataset or _load_vectors(values, is_comparison=is_comparison))
    if values.get("keep_fractions") == "auto" and config.keep_fractions == "1":
        log_info("Data pruning is off, since this is not CIFAR-10 with its own labels; --keep_fractions turns it on.")
    return config


def get_workdir_name(config: Config, *, is_comparison: bool) -> str:
    """Returns the base name of the workdir of a run, or of a comparison with one model."""
    return find_directory(config).name if is_comparison else os.path.basename(config.get_workdir())


def _separate_flags(values: Mapping[str, Any]) -> tuple[dict[str, Any], ComparisonConfig]:
    """Returns the flags of a comparison's runs, and its own."""
    names = {field.name for field in dataclasses.fields(ComparisonConfig)}
    flags = ComparisonConfig(**{name: value for name, value in values.items() if name in names})
    run_values = {name: value for name, value in values.items() if name not in {*names, "smoothing"}}
    if rates := flags.list_rates():
        run_values["learning_rate"] = rates[len(rates) // 2]
    return _COMPARISON_DEFAULTS | run_values, flags


def _load_vectors(values: Mapping[str, Any], *, is_comparison: bool) -> Dataset | None:
    """Returns the dataset as the run reads it, unless it holds images."""
    name = values.get("dataset", Config.dataset)
    if find_input_kind(name, values.get("file_column")) != "vector":
        return None
    config = Config(**{key: value for key, value in values.items() if key != "ensemble_size"})  # that needs the epochs

    @functools.cache
    def load(rules: DataRules) -> Dataset:
        data_config = dataclasses.replace(config.select(DataConfig), image_size=None, resize=None, crop="center")
        return load_configured_dataset(data_config, rules=rules)

    def get_name(rules: DataRules) -> str:
        return get_workdir_name(_apply_defaults(values, load(rules)), is_comparison=is_comparison)

    return load(find_rules(values, slugify_name(config.dataset), get_name, is_comparison=is_comparison))


def _apply_defaults(values: Mapping[str, Any], dataset: Dataset | None) -> Config:
    if dataset is None or dataset.train.input_spec.kind != "vector":
        return Config(**values)
    sample = _sample_table(dataset) if values.get("model", "linear") in _TABLE_RECIPES else None
    values = {"model": "linear", "optimizer": "adamw" if sample is None else "sgd", **values}
    config = Config(**{name: value for name, value in values.items() if name != "ensemble_size"})
    train_size = config.train_examples or dataset.train.size
    steps_per_epoch = max(1, train_size // config.batch_size)
    if sample is None:
        defaults = _select_vector_defaults(config, dataset.train.input_spec.shape[0], steps_per_epoch)
    else:
        defaults = _select_table_defaults(config, sample, train_size, steps_per_epoch)
    return Config(**{**defaults, **values})


def _sample_table(dataset: Dataset) -> np.ndarray | None:
    """Returns some (N, D) training vectors, or `None` unless they are encoded column by column."""
    if dataset.train.input_spec.kind != "vector" or dataset.rules.table_version == 1:
        return None
    sample = dataset.train.stratified_split(_SAMPLE_SIZE)[0].read_inputs()
    return None if find_embedding_columns(sample).any() else sample


def _select_vector_defaults(config: Config, feature_count: int, steps_per_epoch: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"epochs": max(_MIN_VECTOR_EPOCHS, math.ceil(_MIN_VECTOR_STEPS / steps_per_epoch))}
    if config.optimizer == "adamw":
        max_rate = _MAX_LINEAR_RATE if config.model == "linear" else _MAX_RATE
        defaults["learning_rate"] = snap_rate(min(_RATE_TIMES_FEATURES / feature_count, max_rate))
    return defaults


def _select_table_defaults(config: Config, sample: np.ndarray, train_size: int, steps_per_epoch: int) -> dict[str, Any]:
    defaults = dict(_TABLE_RECIPES[config.model])
    defaults["epochs"] = max(defaults["epochs"], min(math.ceil(_MIN_TABLE_STEPS / steps_per_epoch), _MAX_TABLE_EPOCHS))
    rate = defaults.pop("learning_rate")
    if config.optimizer != "sgd":
        return _select_vector_defaults(config, sample.shape[1], steps_per_epoch) | defaults
    encoding = fit_encoding(sample)
    assert encoding is not None
    rows = sample[:: math.ceil(len(sample) * encoding.feature_count / _MAX_SAMPLE_VALUES)]
    variance = np.linalg.norm(encoding.fit_normalization(rows).apply(rows), 2) ** 2 / len(rows)
    return defaults | {
        "learning_rate": snap_rate(rate / max(1, float(variance) / _MAX_STABLE_VARIANCE)),
        "weight_decay": float(f"{_TABLE_PENALTY / train_size:.2g}"),
    }
