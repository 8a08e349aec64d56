"""Groups hold in every fold of a comparison, in its temperatures and in its intervals."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxls
from jaxls import compare
from jaxls.comparison.batched_runner import BatchedRunner
from jaxls.comparison.folds import assign_folds
from jaxls.comparison.results import ComparisonResults, Run
from jaxls.comparison.summary import analyze_comparison
from jaxls.comparison.workdir_runner import split_pool
from jaxls.data.prepare import DataConfig, prepare_dataset
from jaxls.evaluation.calibration import cross_fit_temperatures
from jaxls.files import resolve_path
from jaxls.training.trainer import Trainer


def make_patients(patient_count=60):
    """Each patient has 10 similar rows and a random label."""
    rng, groups = np.random.default_rng(0), np.arange(10 * patient_count) // 10
    vectors = rng.normal(size=(patient_count, 64))[groups] + rng.normal(size=(len(groups), 64)) / 10
    return {"x_train": vectors, "y_train": rng.permutation(patient_count)[groups] % 2, "groups_train": groups}


def load_pool(patient_count=60):
    np.savez("patients.npz", **make_patients(patient_count))
    config, _ = compare.parse_arguments(["--dataset=patients.npz"])
    return config, prepare_dataset(config.select(DataConfig), pool=True)


def analyze_copies(copy_count, **fields):
    """Returns the summary of two methods on 60 test examples, each of which occurs `copy_count` times."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(60), copy_count)
    entries = {}
    for method in ("hard", "ols"):
        predictions = {"test_logits": rng.normal(size=(60, 2))[ids], "test_labels": ids % 2}
        entries[method] = [Run(method, seed, {}, [], predictions.copy, None) for seed in range(3)]
    return analyze_comparison(
        ComparisonResults(entries, "ab", "", "", "", learning_rate=0.1, trains_best=True, **fields)
    ).summary


@pytest.mark.parametrize(("patient_count", "fold_count"), [(60, 1), (60, 3), (60, 5), (4, 2), (4, 1)])
def test_batched_runner_never_trains_on_a_group_that_it_scores(patient_count, fold_count):
    config, pool = load_pool(patient_count)
    runner = BatchedRunner(config, Trainer(config, pool, jax.devices()[:1]), resolve_path("out"), fold_count, tune=True)
    for fold, (test, validations) in enumerate(zip(runner.test_splits, runner._validations, strict=True)):
        assert set(test.groups).isdisjoint(pool.train.groups[runner._folds != fold])
        for validation in validations:
            train_groups = set(runner._get_holdout(validation.holdout_name).train.groups)
            assert train_groups and validation.split.size
            assert train_groups.isdisjoint([*validation.split.groups, *test.groups])
            assert set(validation.split.groups).isdisjoint(test.groups)


def test_split_pool_puts_each_group_in_one_split_of_each_fold():
    for dataset in split_pool(load_pool()[1], 3, 0.1):
        assert [len(set(split.groups)) for split in dataset.splits.values()] == [36, 4, 20]


def test_assign_folds_with_too_few_groups_raises():
    with pytest.raises(ValueError, match="5 folds require as many groups, but 40 examples are in 4"):
        assign_folds(load_pool(4)[1].train, 5)


def test_cross_fit_temperatures_of_a_group_do_not_depend_on_its_logits():
    rng, groups = np.random.default_rng(0), np.arange(200) // 10
    labels = rng.integers(3, size=200)
    logits = rng.normal(size=(200, 3)) + np.eye(3)[labels]
    before = cross_fit_temperatures(logits, labels, groups)
    after = cross_fit_temperatures(np.where(groups[:, None] == 0, -9 * logits, logits), labels, groups)
    assert np.array_equal(before[:10], after[:10]) and not np.array_equal(before, after)


@pytest.mark.parametrize("metric", ["error", "nll"])
def test_interval_of_groups_of_copies_is_that_of_one_example_each(metric):
    summaries = analyze_copies(1), analyze_copies(10, test_groups=np.arange(600) // 10), analyze_copies(10)
    expected, grouped, ungrouped = (
        (stats := each["methods"][1]["measures"][metric])["high"] - stats["low"] for each in summaries
    )
    assert grouped == pytest.approx(expected)
    assert ungrouped < expected / 2
    assert any("600 test examples are in 60 groups" in note for note in summaries[1]["notes"])


def test_verdict_with_one_test_group_has_no_interval():
    assert "all of one group" in analyze_copies(1, test_groups=np.zeros(60, int))["verdict"][0]


def test_verdict_with_shared_groups_says_so_and_claims_no_unbiased_estimate():
    verdict = " ".join(analyze_copies(1, shared_group_counts={"test": 12})["verdict"])
    assert "Your splits share groups: 12 test examples" in verdict and "unbiased" not in verdict


def test_compare_methods_on_patients_with_random_labels_estimates_chance():
    summary = jaxls.compare_methods(
        make_patients(), methods=["hard"], seeds=1, learning_rate=[0.01, 0.1], workdir="out"
    )
    assert summary["best"]["estimated_error"] == pytest.approx(0.5, abs=0.15)
    assert (summary["test_groups"], summary["shared_group_examples"]) == (60, {})
    assert len(set(np.load("out/best/predictions.npz")["test_groups"])) == 60
    assert json.loads(Path("out/best/run.json").read_text())["rules"]["grouping"] == "related"


@pytest.mark.slow
def test_compare_methods_with_a_patient_in_both_given_splits_says_so():
    arrays = {
        key.replace("train", split): values[rows]
        for key, values in make_patients().items()
        for split, rows in {"train": slice(497), "test": slice(497, None)}.items()
    }
    summary = jaxls.compare_methods(arrays, methods=["hard"], seeds=1, learning_rate=[0.01, 0.1], best=False)
    assert any("Your splits share groups: 3 test examples" in paragraph for paragraph in summary["verdict"])
