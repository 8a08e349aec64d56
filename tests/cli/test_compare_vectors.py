import csv
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.comparison.batched_runner import BatchedRunner
from jaxls.comparison.results import Candidate
from jaxls.comparison.trials import Trial
from jaxls.data.prepare import DataConfig, prepare_dataset
from jaxls.files import resolve_path
from jaxls.training.trainer import Trainer

ARRAYS = tiny.make_vectors(150)
FLAGS = ["--dataset=vectors.npz", "--workdir=out", "--methods=uniform", "--seeds=2", "--epochs=2", "--batch_size=24"]


@pytest.fixture(autouse=True)
def _write_dataset(_isolate_environment):
    np.savez("vectors.npz", **ARRAYS)


def read_rows(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.figures
def test_compare_on_vectors_cross_validates_trains_best_and_resumes(capsys, monkeypatch):
    assert run_command(compare.main, FLAGS) == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["tuned"], summary["folds"], summary["test_examples"]) == (True, 5, 150)
    assert "Tuning" in Path("out/report.html").read_text() and "Features" not in Path("out/report.html").read_text()
    rows, (row,) = read_rows("out/test_predictions.csv"), summary["methods"]
    assert {int(each["example"]): int(each["label"]) for each in rows} == dict(enumerate(ARRAYS["y_train"]))
    error = np.mean([each["label"] != each[row["method"]] for each in rows])
    assert error == pytest.approx(row["measures"]["error"]["by_seed"][0]) and error < 0.4

    best = jaxls.load_run("out")
    settings = best.description.settings
    assert (settings["smoothing"], settings["learning_rate"]) == (row["method"], row["learning_rate"])
    assert len(read_rows("out/best/suspects.csv")) == 150
    assert best.result["test_source"] == "comparison"
    fresh = tiny.make_vectors(3000, seed=1)
    fresh_error = np.mean(best(fresh["x_train"]).argmax(1) != fresh["y_train"])
    assert fresh_error == pytest.approx(summary["best"]["estimated_error"], abs=0.08)

    before = tiny.snapshot_files("out/trials") | tiny.snapshot_files("out/best")
    capsys.readouterr()
    monkeypatch.setattr("jaxls.report.comparison.render_page", lambda *arguments: "")
    assert run_command(compare.main, FLAGS) == 0
    assert tiny.snapshot_files("out/trials") | tiny.snapshot_files("out/best") == before
    assert json.loads(Path("out/summary.json").read_text()) == summary

    assert run_command(compare.main, [*FLAGS, "--learning_rate=0.02,0.05", "--seeds=1"]) == 0
    assert jaxls.load_run("out/replaced/best-1").result == best.result
    assert jaxls.load_run("out").description.settings["learning_rate"] in (0.02, 0.05)

    assert run_command(compare.main, [*FLAGS, "--folds=3"]) == 2
    np.savez("vectors.npz", **tiny.make_vectors(150, seed=2))
    assert run_command(compare.main, FLAGS) == 2
    folds_error, data_error = capsys.readouterr().err.splitlines()
    assert "--folds is 3 here and 5 there" in folds_error and "changed since the comparison began" in data_error


@pytest.mark.parametrize("fold_count", [1, 5])
def test_validation_scores_of_a_fold_do_not_depend_on_its_test_labels(fold_count, tmp_path):
    config, _ = compare.parse_arguments(FLAGS)
    pool = prepare_dataset(config.select(DataConfig), pool=True)

    def create_runner(name):
        (tmp_path / name).mkdir()
        trainer = Trainer(config, pool, jax.devices()[:1])
        return BatchedRunner(config, trainer, resolve_path(tmp_path / name), fold_count, tune=True)

    trials, runner = [Trial(Candidate("uniform", 0.01), 0, 0)], create_runner("before")
    expected = runner.validate(trials)
    pool.train.labels[runner.test_splits[0].rows] = 0
    assert create_runner("after").validate(trials) == expected


def test_compare_with_folds_and_a_test_split_exits_before_training(capsys):
    np.savez("vectors.npz", **ARRAYS, x_test=ARRAYS["x_train"][:9] + 1, y_test=ARRAYS["y_train"][:9])
    assert run_command(compare.main, [*FLAGS, "--folds=5"]) == 2
    assert "requires data without a test or validation split" in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.slow
def test_compare_with_folds_of_ordinary_runs_tests_every_example_once():
    assert run_command(compare.main, [*FLAGS, "--notune", "--folds=2", "--mixup=0.2", "--seeds=1", "--nobest"]) == 0
    assert sorted(int(each["example"]) for each in read_rows("out/test_predictions.csv")) == list(range(150))
    assert jaxls.load_run("out/uniform-fold1-seed0").result["test_accuracy"] > 0.3
