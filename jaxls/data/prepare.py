"""Loads a dataset and applies the configured labels, noise, validation split and subset."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxls import files
from jaxls.data.column_flags import ColumnFlags
from jaxls.data.dataset import Dataset
from jaxls.data.label_files import read_labels, read_labels_by_file
from jaxls.data.label_noise import add_noise
from jaxls.data.rules import CURRENT_RULES, DataRules
from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Holds the flags of the same names."""

    dataset: str
    data_dir: str | None
    image_size: int | None
    resize: int | None
    train_labels: str | None
    noise: str
    noise_rate: float
    noise_seed: int
    validation_fraction: float
    train_examples: int | None
    label_column: str | None = None
    file_column: str | None = None
    crop: str = "center"
    group_column: str | None = None
    feature_columns: str | None = None
    ignore_columns: str | None = None
    categorical_columns: str | None = None
    missing_labels: str | None = None

    @property
    def column_flags(self) -> ColumnFlags:
        return ColumnFlags(*(getattr(self, name) for name in ColumnFlags._fields))


def prepare_dataset(
    config: DataConfig,
    *,
    legacy: bool = False,
    pool: bool = False,
    arrays: Mapping[str, Any] | None = None,
    rules: DataRules = CURRENT_RULES,
) -> Dataset:
    """Returns the dataset that `config` specifies.

    Args:
        config: The flags.
        legacy: Selects the data rules of format 1.
        pool: Holds nothing out of the training data. If the source has no held-out split, `test` is `train`.
        arrays: Replaces `config.dataset` with arrays that have the keys of an .npz file, or with a table.
        rules: The rules that a stored run began with.
    """
    dataset = load_configured_dataset(config, legacy=legacy, arrays=arrays, rules=rules)
    if pool:
        dataset = dataset.merge_test()
    if legacy and config.dataset != "digits":
        dataset = dataset.replace(flip_by_default=True)
    if config.train_labels:
        dataset = _replace_labels(dataset, config.train_labels)
    if config.noise_rate:
        num_classes = len(dataset.class_names)
        labels = add_noise(dataset.train.labels, num_classes, config.noise, config.noise_rate, config.noise_seed)
        dataset = dataset.replace(train=dataclasses.replace(dataset.train, labels=labels))
    # Noise is added before the split, because a real noisy dataset has no clean validation labels.
    if config.validation_fraction and dataset.validation is None and not pool:
        dataset = dataset.with_validation(config.validation_fraction)
    if config.train_examples:
        dataset = dataset.with_train_examples(config.train_examples)
    if pool and not dataset.has_own_test:
        dataset = dataset.replace(test=dataset.train)
    if dataset.table_encoding is not None:
        from jaxls.data.tabular.encoding import refit_encoding  # pyarrow is slow to import

        dataset = refit_encoding(dataset)
    if config.train_labels or config.noise_rate:
        dataset.check_classes_are_trained("--train_labels" if config.train_labels else "--noise_rate")
    return dataset


def load_configured_dataset(
    config: DataConfig,
    *,
    legacy: bool = False,
    arrays: Mapping[str, Any] | None = None,
    rules: DataRules = CURRENT_RULES,
) -> Dataset:
    """Like `prepare_dataset`, without other labels, noise, a validation split or a subset."""
    return load_dataset(
        config.dataset if arrays is None else arrays,
        config.data_dir,
        config.resize or config.image_size,
        legacy=legacy,
        label_column=config.label_column,
        file_column=config.file_column,
        crop=config.crop,
        column_flags=config.column_flags,
        rules=rules,
    )


def _replace_labels(dataset: Dataset, path: str) -> Dataset:
    """Replaces the training labels. Labels in the file for examples held out for testing are ignored."""
    train, source_size, notes = dataset.train, dataset.source_train_size or dataset.train.size, dataset.notes
    if dataset.file_names is None or dataset.legacy:
        labels = read_labels(path, source_size, dataset.class_names)[train.rows]
    else:
        labels_by_row = read_labels_by_file(path, dataset.file_names, source_size, dataset.class_names)
        labels = np.array([labels_by_row.get(row, label) for row, label in zip(train.rows, train.labels, strict=True)])
        listed_count = sum(row in labels_by_row for row in train.rows)
        notes += (f"--train_labels lists {listed_count:,} of the {train.size:,} training images",)
    return dataset.replace(train=dataclasses.replace(train, labels=labels.astype(np.int32)), notes=notes)


def read_votes(path: str, dataset: Dataset) -> np.ndarray:
    """Returns the (test size, K) vote counts in the .npy file at `path`, validated against `dataset`."""
    shape = (dataset.test.size, len(dataset.class_names))
    try:
        votes = np.asarray(files.read_arrays(files.resolve_path(path)), np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"--human_votes={path} is not a .npy file of numbers") from error
    if votes.shape != shape:
        raise InputError(f"--human_votes={path} has shape {votes.shape}, but the test split requires {shape}")
    if not (np.isfinite(votes).all() and (votes >= 0).all() and votes.any(1).all()):
        raise InputError(f"--human_votes={path} must have finite, non-negative counts and a vote for every image")
    return votes
