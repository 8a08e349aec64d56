"""What release 0.4.0 stored still opens, predicts and resumes, with the settings that it had."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures.make_format_1 import COMMANDS
from numpy.testing import assert_allclose
from tiny import read_run, snapshot_files

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.data.sources.registry import load_dataset
from jaxls.evaluation.metrics import fit_temperature, log_probabilities
from jaxls.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
WORKDIRS = {
    "resnet": "runs/digits-resnet20-ps_kd-seed0-06a200a6",
    "module": "runs/digits-tiny_GrayNet-ols-seed0-277bf65b",
    "frozen": "runs/frozen",
    "speednet": "runs/speednet",
}
COMPARISON = Path("runs/compare-digits-tiny_GrayNet-1f03b0ee")


@pytest.fixture(autouse=True)
def _unpack_stored_runs(_isolate_environment):
    shutil.unpack_archive(FIXTURES / "stored-format-1.zip")
    shutil.unpack_archive(FIXTURES / "run-format-1.zip", WORKDIRS["speednet"])
    for path in [*Path("runs").rglob("*.json"), *Path("runs").rglob("*.flags")]:
        path.write_text(path.read_text().replace("/ROOT", Path.cwd().as_posix()))


@pytest.mark.parametrize("name", ["resnet", "module"])
def test_same_command_finds_the_default_workdir_and_changes_no_file(name, capsys):
    before = snapshot_files("runs")
    command = [argument.replace("finetune.flags", "finetune-resnet.flags") for argument in COMMANDS[name]]  # as renamed
    assert run_command(main, command) == 0
    output = capsys.readouterr().out
    assert f"The run in {WORKDIRS[name]} is already complete" in output
    assert "at temperature" in output
    assert before.items() <= snapshot_files("runs").items()


@pytest.mark.parametrize("workdir", WORKDIRS.values(), ids=WORKDIRS)
def test_stored_run_predicts_with_a_temperature_and_resumes(workdir, capsys):
    (stored, stored_history), predictions = read_run(workdir), dict(np.load(f"{workdir}/predictions.npz"))
    temperature = fit_temperature(predictions["test_logits"], predictions["test_labels"])
    probabilities = jaxls.load_run(workdir)(load_dataset("digits").test.read_inputs())
    expected = np.exp(log_probabilities(predictions["test_logits"], temperature))
    assert_allclose(probabilities, expected, atol=2e-3)

    Path(workdir, "result.json").unlink()
    shutil.rmtree(max(Path(workdir, "checkpoints").iterdir(), key=lambda path: int(path.name)))
    assert run_command(main, [f"--flagfile={workdir}/run.flags", f"--workdir={workdir}"]) == 0
    assert "Resuming at step" in capsys.readouterr().out
    result, history = read_run(workdir)
    assert history[0] == stored_history[0]
    assert result["test_nll"] == pytest.approx(stored["test_nll"], rel=2e-3)


def test_unfinished_run_keeps_its_splits_flips_pixel_scale_and_label_order(capsys):
    assert run_command(main, [*COMMANDS["photos"], "--workdir=runs/unfinished"]) == 0
    assert "--flip=true" in Path("runs/unfinished/run.flags").read_text()
    assert run_command(main, [*COMMANDS["photos"], "--flip", "--workdir=runs/unfinished"]) == 0
    output = capsys.readouterr().out
    assert "Images: 48 train, 9 validation, 12 test" in output
    assert "test images have a duplicate in training" in output
    assert read_run("runs/unfinished")[0]["test_nll"] == pytest.approx(read_run("runs/photos")[0]["test_nll"], rel=1e-4)
    for workdir in ("runs/photos", "runs/unfinished"):
        probabilities = jaxls.load_run(workdir)(sorted(Path("photos/val").glob("*/*")))
        assert_allclose(probabilities, np.load("photos-probabilities.npy"), atol=2e-3)


def test_stored_run_with_changed_data_is_refused(capsys):
    shutil.copy("photos/val/b/1.png", "photos/val/a/0.png")
    assert run_command(main, [*COMMANDS["photos"], "--workdir=runs/photos"]) == 2
    assert "the data changed" in capsys.readouterr().err


def test_attack_added_to_a_stored_module_keeps_its_model_and_metrics():
    workdir = WORKDIRS["module"]
    stored, model = read_run(workdir)[0], Path(workdir, "model.safetensors").read_bytes()
    assert run_command(main, [*COMMANDS["module"], "--attacks=pgd"]) == 0
    result = read_run(workdir)[0]
    assert {key: result[key] for key in stored if key != "measures"}.items() <= stored.items()
    assert "test_accuracy_pgd" in result
    assert Path(workdir, "model.safetensors").read_bytes() == model
    assert jaxls.load_run(workdir).temperature == result["temperature"]


def test_stored_module_with_a_damaged_model_is_rebuilt_and_keeps_its_metrics():
    workdir = WORKDIRS["module"]
    stored = read_run(workdir)[0]
    os.truncate(f"{workdir}/model.safetensors", 100)
    assert run_command(main, [*COMMANDS["module"], "--notta", "--attacks="]) == 0
    assert stored.items() <= read_run(workdir)[0].items()


@pytest.mark.parametrize("name", ["module", "resnet"])
def test_stored_model_with_zeroed_bytes_is_refused(name):
    path = Path(WORKDIRS[name], "model.safetensors")
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    with pytest.raises(ValueError, match="is damaged"):
        jaxls.load_run(path.parent)


def test_stored_comparison_extends_and_leaves_its_noisy_temperatures(capsys):
    stored = json.loads((COMPARISON / "summary.json").read_text())["methods"][1]
    assert run_command(compare.main, [*COMMANDS["comparison"], "--methods=uniform"]) == 0
    assert "2 of 6 runs pending" in capsys.readouterr().out
    row = json.loads((COMPARISON / "summary.json").read_text())["methods"][1]
    assert row["measures"]["error"]["by_seed"] == stored["measures"]["error"]["by_seed"]
    predictions = np.load(COMPARISON / "ols-seed0/predictions.npz")
    expected = fit_temperature(predictions["test_logits"], predictions["test_labels"])
    assert jaxls.load_run(COMPARISON / "ols-seed0").temperature == pytest.approx(expected, rel=1e-4)
    assert json.loads((COMPARISON / "uniform-seed0/run.json").read_text())["legacy"]
