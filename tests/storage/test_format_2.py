"""What release 0.5.0 stored still opens, predicts, resumes and extends, with the data that it began with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures.make_format_2 import COMMANDS, compute_probabilities, make_arrays
from numpy.testing import assert_allclose
from tiny import read_run, snapshot_files

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.config import Config
from jaxls.data.rules import FORMAT_2_RULES
from jaxls.main import main
from jaxls.storage.workdir import Workdir

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _unpack_stored_runs(_isolate_environment):
    shutil.unpack_archive(FIXTURES / "stored-format-2.zip")
    for path in [*Path("runs").rglob("*.json"), *Path("runs").rglob("*.flags")]:
        path.write_text(path.read_text().replace("/ROOT", Path.cwd().as_posix()))


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("name", ["table", "arrays", "photos", "crops"])
def test_stored_run_is_complete_and_predicts_as_it_did(name, capsys):
    before = snapshot_files("runs")
    assert run_command(main, [*COMMANDS[name], f"--workdir=runs/{name}"]) == 0
    assert "is already complete" in capsys.readouterr().out
    assert before.items() <= snapshot_files("runs").items()
    assert_allclose(compute_probabilities(name), np.load("probabilities.npz")[name], atol=2e-3)


def test_same_command_finds_the_default_workdir(capsys):
    workdir = Path("runs/table").rename(Config(**read_json("runs/table/run.json")["settings"]).get_workdir())
    assert run_command(main, COMMANDS["table"]) == 0
    assert f"The run in {workdir} is already complete" in capsys.readouterr().out


def test_train_with_the_same_arrays_finds_the_default_workdir():
    (workdir,) = Path("runs").glob("arrays_*")
    assert jaxls.train(make_arrays()).result["params_sha256"] == read_run(workdir)[0]["params_sha256"]
    assert list(Path("runs").glob("arrays_*")) == [workdir]


@pytest.mark.parametrize("name", ["table", pytest.param("photos", marks=pytest.mark.slow)])
def test_unfinished_run_keeps_its_encoding_splits_and_pixels(name, capsys):
    workdir = f"runs/unfinished-{name}"
    assert run_command(main, [*COMMANDS[name], f"--workdir={workdir}"]) == 0
    assert "Resuming at step 3" in capsys.readouterr().out
    assert Workdir(workdir).read_origin().rules == FORMAT_2_RULES
    assert_allclose(compute_probabilities(f"unfinished-{name}"), np.load("probabilities.npz")[name], atol=2e-3)
    assert run_command(main, [f"--flagfile={workdir}/run.flags", f"--workdir={workdir}"]) == 0
    assert "is already complete" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["arrays", "crops"])
def test_stored_run_resumes_from_an_earlier_checkpoint_to_the_same_result(name):
    workdir = Path("runs", name)
    stored = read_run(workdir)[0]
    (workdir / "result.json").unlink()
    shutil.rmtree(max((workdir / "checkpoints").iterdir(), key=lambda path: int(path.name)))
    assert run_command(main, [*COMMANDS[name], f"--workdir={workdir}"]) == 0
    assert read_run(workdir)[0]["test_nll"] == pytest.approx(stored["test_nll"], rel=1e-4)


def test_stored_comparison_in_its_default_workdir_extends_with_its_model_and_folds():
    assert_allclose(compute_probabilities("comparison"), np.load("probabilities.npz")["comparison"], atol=2e-3)
    digest = Config(**read_json("runs/comparison/comparison.json")["settings"]).compute_digest()
    directory = Path("runs/comparison").rename(f"runs/compare-table_csv-linear-{digest}")
    stored, model = read_json(directory / "summary.json"), (directory / "best/model.safetensors").read_bytes()
    assert run_command(compare.main, [*COMMANDS["comparison"], "--seeds=3"]) == 0
    summary = read_json(directory / "summary.json")
    assert (summary["model"], summary["model_scores"], summary["test_groups"]) == ("linear", {}, None)
    stored_nlls, nlls = (each["methods"][0]["measures"]["nll"]["by_seed"] for each in (stored, summary))
    assert nlls == pytest.approx([*stored_nlls, stored_nlls[0]], rel=0.02)
    assert (directory / "best/model.safetensors").read_bytes() == model
