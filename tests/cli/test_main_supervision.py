import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxls
from jaxls.cli.command import run_command
from jaxls.inference.stored_model import load_stored_model
from jaxls.main import main
from jaxls.training.compiled_steps import CompiledSteps

TRAIN, TEST = tiny.make_vectors(240), tiny.make_vectors(300, seed=1)
FLAGS = ["--dataset=vectors.npz", "--epochs=4", "--batch_size=24", "--learning_rate=0.1"]
TRACKER_SOURCE = """
records = []
class Recorder:
    def __init__(self, workdir): records.append(workdir)
    def log_metrics(self, record): records.append(record["epoch"])
"""


def write_dataset(rows=slice(None), labels=TRAIN["y_train"]):
    np.savez(
        "vectors.npz",
        x_train=TRAIN["x_train"][rows],
        y_train=labels[rows],
        x_test=TEST["x_train"],
        y_test=TEST["y_train"],
    )


def train(workdir, *flags):
    assert run_command(main, [*FLAGS, f"--workdir={workdir}", *flags]) == 0
    return jaxls.load_run(workdir)


def read_rows(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_main_with_balanced_weights_raises_the_rare_class_recall_in_consistent_tables():
    write_dataset((TRAIN["y_train"] != 2) | (np.arange(240) < 18))
    train("plain")
    result = train("balanced", "--class_weights=balanced").result
    plain, balanced = (
        [float(row["recall"]) for row in read_rows(f"{name}/test_recalls.csv")] for name in ("plain", "balanced")
    )
    assert balanced[2] > plain[2] + 0.1
    assert result["test_balanced_accuracy"] == pytest.approx(np.mean(balanced), abs=1e-5)
    predictions, confusions = read_rows("balanced/test_predictions.csv"), read_rows("balanced/test_confusions.csv")
    assert np.mean([row["label"] == row["predicted"] for row in predictions]) == result["test_accuracy"]
    assert sum(int(row["examples"]) for row in confusions if row["label"] == row["predicted"]) == round(
        300 * result["test_accuracy"]
    )


def test_main_with_averaging_an_ensemble_and_a_tracker_reports_each(monkeypatch, tmp_path):
    write_dataset()
    Path("recording.py").write_text(TRACKER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    run_steps, kernels = CompiledSteps.run_steps, []

    def run_single_steps(steps, state, chunk, step_count, scale):
        for _ in range(step_count):
            state = run_steps(steps, state, chunk, 1, scale)
            kernels.append(np.array(state.variables.params["head"]["kernel"]))
        return state

    monkeypatch.setattr(CompiledSteps, "run_steps", run_single_steps)
    run = train("run", "--ema_decay=0.95", "--ensemble_size=2", "--tracker=recording:Recorder")
    stored = load_stored_model("run").variables.params["head"]["kernel"]
    assert_allclose(stored, np.average(kernels, 0, 0.95 ** np.arange(40)[::-1]), atol=1e-5)
    probabilities = sum(softmax(np.load(f"run/ensemble/{epoch}.npy"), 1) for epoch in (2, 4))
    assert run.result["test_accuracy_ensemble"] == np.mean(probabilities.argmax(1) == TEST["y_train"])
    assert __import__("recording").records == ["run", 1, 2, 3, 4]


def test_main_with_a_teacher_learns_from_it_and_refuses_a_changed_one(capsys):
    write_dataset()
    teacher = train("teacher")
    write_dataset(labels=(TRAIN["y_train"] + 1) % 3)
    flags = ["--smoothing=distillation,alpha=1", "--teacher=teacher"]
    student = train("student", *flags)
    assert np.mean(student(TEST["x_train"]).argmax(1) == teacher(TEST["x_train"]).argmax(1)) > 0.9
    Path("teacher/result.json").write_text(json.dumps(teacher.result | {"params_sha256": "0"}))
    assert run_command(main, [*FLAGS, "--workdir=student", *flags]) == 2
    assert "the teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--smoothing=distillation", "requires --teacher"),
        ("--teacher=run", "requires --smoothing=distillation"),
        ("--ensemble_size=5", "at most --epochs=4"),
        ("--tracker=wandb", "module:factory"),
        ("--image_size=8", "requires images"),
    ],
)
def test_main_with_an_invalid_combination_exits_before_training(flag, message, capsys):
    write_dataset()
    assert run_command(main, [*FLAGS, flag]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
