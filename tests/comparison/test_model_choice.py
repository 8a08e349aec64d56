import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.comparison.flags import Entry
from jaxls.comparison.model_choice import choose_models, tune_chosen_models
from jaxls.comparison.results import Score
from jaxls.comparison.setups import ModelSetup
from jaxls.comparison.tuning import RateGrid

ENTRIES = [Entry(name, (name,), tunes_strength=False) for name in ("hard", "ols")]


def make_setup(best_rate, fold_nlls):
    """Returns a setup whose runner records its trials, and scores best at `best_rate`. An NLL of `None` diverges."""
    requested_trials = []

    def compute_score(trial):
        distance, nll = abs(math.log10(trial.candidate.learning_rate / best_rate)), fold_nlls[trial.fold]
        return None if nll is None else Score(distance, distance, nll + distance, 1.0)

    def validate(trials):
        requested_trials.extend(trials)
        return list(map(compute_score, trials))

    runner = SimpleNamespace(test_splits=fold_nlls, validate=validate, trials=requested_trials)
    return ModelSetup(SimpleNamespace(seed=0), runner, None, RateGrid.from_start(0.1, snap=True))


def test_each_fold_gets_the_model_and_rate_of_its_own_validation_data():
    setups = {"linear": make_setup(1.0, [0.5, 0.5, 0.5]), "mlp": make_setup(0.01, [0.2, 0.6, 0.4])}
    choice = choose_models(setups, ENTRIES[0])
    assert choice == ("mlp", ["mlp", "linear", "mlp"], pytest.approx({"linear": 0.5, "mlp": 0.4}))
    tuning = tune_chosen_models(setups, choice, ENTRIES, "error")["ols"]
    assert [each.learning_rate for each in (tuning.selected, *tuning.fold_choices)] == [0.01, 0.01, 1.0, 0.01]
    assert {trial.fold for trial in setups["linear"].runner.trials if trial.candidate.method == "ols"} == {1}


@pytest.mark.parametrize("mlp_nlls", [[0.5, 0.5], [None, None]], ids=["tie", "divergence"])
def test_choose_models_without_a_better_alternative_keeps_the_first(mlp_nlls):
    choice = choose_models({"linear": make_setup(0.1, [0.5, 0.5]), "mlp": make_setup(0.1, mlp_nlls)}, ENTRIES[0])
    assert (choice.selected, choice.fold_models) == ("linear", ["linear"] * 2)


@pytest.mark.slow
def test_default_comparison_on_an_interaction_chooses_mlp_and_resumes(capsys):
    cells = np.random.default_rng(0).normal(size=(600, 2)).round(3)
    labels = np.where(cells.prod(1) > 0, "same", "opposite")
    np.savetxt("xor.csv", np.column_stack([cells, labels]), "%s", ",", header="a,b,label", comments="")
    arguments = ["--dataset=xor.csv", "--methods=hard", "--seeds=1", "--learning_rate=0.1,0.32"]
    assert run_command(compare.main, arguments) == 0
    (directory,) = Path("runs").glob("compare-xor_csv-linear_mlp-*")
    summary = json.loads((directory / "summary.json").read_text())
    assert (summary["model"], summary["fold_models"]) == ("mlp", ["mlp"] * 5)
    assert summary["best"]["estimated_error"] < 0.1
    assert any(paragraph.startswith("The model is `mlp`") for paragraph in summary["verdict"])
    assert np.mean(jaxls.load_run(directory)("xor.csv").argmax(1) == (labels == "same")) > 0.9

    before = tiny.snapshot_files(directory / "mlp") | tiny.snapshot_files(directory / "best")
    Path("comparison.flags").write_text(summary["flags"])
    assert run_command(compare.main, ["--flagfile=comparison.flags", f"--workdir={directory}"]) == 0
    assert tiny.snapshot_files(directory / "mlp") | tiny.snapshot_files(directory / "best") == before
    assert run_command(compare.main, [*arguments, "--model=linear", f"--workdir={directory}"]) == 2
    assert "--model is linear here and chosen on validation data there" in capsys.readouterr().err
