"""Divides a pool of examples into folds, and merges the runs on those folds into one."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from jaxls.comparison.results import Run, average_histories
from jaxls.data.dataset import Split
from jaxls.data.partition import assign_parts, has_repeats
from jaxls.errors import InputError
from jaxls.evaluation.calibration import cross_fit_temperatures
from jaxls.evaluation.metrics import METRICS, Predictions


def assign_folds(split: Split, fold_count: int) -> np.ndarray:
    """Returns the (N,) fold of each example. Folds are stratified, and a group or identical examples share one."""
    if (groups := split.groups) is not None and has_repeats(groups):
        if (group_count := len(np.unique(groups))) < fold_count:
            raise InputError(
                f"{fold_count} folds require as many groups, but {split.size:,} examples are in {group_count}; "
                "set fewer --folds, or another --group_column"
            )
        return assign_parts(split.source_labels, groups, [1 / fold_count] * fold_count)
    _, first_ids, group_ids = np.unique(split.digests, return_index=True, return_inverse=True)
    if len(first_ids) < fold_count:
        raise InputError(f"{len(first_ids)} distinct examples are too few for {fold_count} folds")
    # RandomState's stream, unlike Generator's, is stable across NumPy versions.
    order = np.lexsort((np.random.RandomState(0).permutation(len(first_ids)), split.source_labels[first_ids]))
    return (np.argsort(order) % fold_count)[group_ids]


def limit_fold_count(split: Split, fold_count: int) -> int:
    """Returns `fold_count`, or the number of groups in `split` if that is smaller, but at least 2."""
    return fold_count if split.groups is None else max(2, min(fold_count, len(np.unique(split.groups))))


def select_test_examples(pool: Split, ids: np.ndarray) -> Split:
    """Returns the examples at `ids` with their labels before any label noise, as every test split has them."""
    split = pool.select(ids)
    return dataclasses.replace(split, labels=split.source_labels)


def concatenate_splits(splits: Sequence[Split]) -> Split:
    """Takes splits of one store."""
    fields = ("rows", "labels", "source_labels")
    arrays = {name: np.concatenate([getattr(split, name) for split in splits]) for name in fields}
    return dataclasses.replace(splits[0], **arrays)


def merge_runs(runs: Sequence[Run]) -> Run:
    """Returns the `runs` of one seed on each fold as one run on all their examples, which diverged if any has."""
    results = [run.result for run in runs if run.result is not None]
    if len(runs) == 1 or len(results) < len(runs):
        return next((run for run in runs if run.result is None), runs[0])

    def read_predictions() -> Predictions:
        folds = [run.read_predictions() for run in runs]
        keys = [key for key in folds[0] if key.startswith("test_")]
        # The scale of the logits depends on the fold's learning rate, so no temperature suits all folds.
        temperatures = [
            cross_fit_temperatures(fold["test_logits"], fold["test_labels"], fold.get("test_groups"))
            if result["temperature_split"] == "test"
            else np.full(len(fold["test_labels"]), result["temperature"])
            for fold, result in zip(folds, results, strict=True)
        ]
        merged = {key: np.concatenate([fold[key] for fold in folds]) for key in keys}
        return merged | {"test_temperatures": np.concatenate(temperatures)}

    # The other metrics are computed again, from the merged predictions.
    keys = [metric.key for metric in METRICS.values() if not metric.compute]
    keys += ["temperature", "images_per_second", "train_seconds"]
    result = {key: fmean(each[key] for each in results) for key in keys if all(key in each for each in results)}
    result["metric_settings"] = results[0].get("metric_settings", {})
    history = average_histories([run.history for run in runs])
    return dataclasses.replace(runs[0], result=result, history=history, read_predictions=read_predictions)
