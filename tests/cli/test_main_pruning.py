import os
import signal
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny import make_vectors, read_run

import jaxls
from jaxls.cli.command import run_command
from jaxls.cli.flags import parse_flags
from jaxls.cli.recipe import create_config
from jaxls.config import Config
from jaxls.main import main
from jaxls.storage.checkpoint_files import read_checkpoint
from jaxls.storage.workdir import Workdir
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.step import train_step

PRUNING = "--keep_fractions=1,0.75,0.5"


def read_final_arrays(workdir, step=18):
    return read_checkpoint(Workdir(Path(workdir).resolve()).checkpoints / str(step)).arrays


@pytest.fixture(scope="module")
def pruned_run(flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pruned")
    with mock.patch("jaxls.training.step_factory.train_step", wraps=train_step) as traced_step:
        main([*flags, PRUNING, f"--workdir={directory}"])
    assert traced_step.call_count == 1
    return directory


def test_main_with_pruning_counts_only_the_steps_and_examples_that_trained(pruned_run):
    result, history = read_run(pruned_run)
    assert [record["step"] for record in history] == [8, 14, 18]
    assert_allclose(result["images_per_second"], 10 * 24 / sum(record["seconds"] for record in history[1:]))
    assert history[-1]["train_accuracy"] > 0.6  # a mean over eight steps would be at most 0.5
    arrays = read_final_arrays(pruned_run)
    assert arrays["pruning.visit_counts"].sum() == 18 * 24
    assert np.bincount(arrays["margins"][:, 1].astype(int))[3] == 8 * 24  # those of the first epoch count in all three


def test_main_with_pruning_resumes_in_mid_epoch_to_the_same_weights(flags, pruned_run, monkeypatch):
    run_steps = CompiledSteps.run_steps

    def run_steps_with_signal(steps, state, *arguments):
        if int(state.step) in (10, 13):
            os.kill(os.getpid(), signal.SIGTERM)
        return run_steps(steps, state, *arguments)

    monkeypatch.setattr(CompiledSteps, "run_steps", run_steps_with_signal)
    assert [run_command(main, [*flags, PRUNING, "--workdir=run"]) for _ in range(3)] == [143, 143, 0]
    assert read_run("run")[0]["params_sha256"] == read_run(pruned_run)[0]["params_sha256"]
    assert Path("run/suspects.csv").read_bytes() == (pruned_run / "suspects.csv").read_bytes()


def test_main_with_pruning_streamed_on_one_device_selects_the_same_examples(flags, pruned_run, monkeypatch):
    monkeypatch.setattr("jaxls.data.loader._CHUNK_BYTES", 4 * 24 * 108)  # four steps
    monkeypatch.setattr("jaxls.training.trainer.find_devices", lambda accelerator: jax.devices()[:1])
    main([*flags, PRUNING, "--workdir=run", "--stream", "--parallel=shard_map"])
    actual, expected = map(read_final_arrays, ("run", pruned_run))
    assert_array_equal(actual["pruning.visit_counts"], expected["pruning.visit_counts"])
    assert_allclose(actual["margins"], expected["margins"], atol=1e-2)


@pytest.mark.slow
def test_compare_methods_with_pruning_trains_heads_with_per_example_state():
    options = {"seeds": 2, "folds": 1, "tune": False, "best": False, "batch_size": 10, "epochs": 3}
    methods = ["ps_kd", "self_adaptive,start_epoch=1", "elr"]
    jaxls.compare_methods(make_vectors(300), methods=methods, keep_fractions=[1, 0.5, 0.5], workdir="runs", **options)
    runs = [read_run(path.parent) for path in Path("runs").glob("*/result.json")]
    assert len(runs) == 6
    for result, history in runs:
        assert history[2]["step"] < 2.1 * history[0]["step"]
        assert result["test_accuracy"] > 0.6


@pytest.mark.parametrize("flag", ["--noise_rate=0.2", "--train_labels=labels.npy", "--dataset=cifar100"])
def test_preset_on_other_data_or_labels_prunes_only_on_request(flag, capsys):
    def get_fractions(*flags):
        return create_config(parse_flags(["--flagfile=ols.flags", *flags], Config)[0]).keep_fractions

    assert get_fractions() != "1"
    assert get_fractions(flag, "--keep_fractions=1,0.5") == "1,0.5"
    assert not capsys.readouterr().out
    assert get_fractions(flag) == "1"
    assert "Data pruning is off" in capsys.readouterr().out


def test_paper_recipes_never_prune():
    paths = Path(__file__).parents[2].glob("experiments/paper/*.flags")
    assert {Config(**parse_flags([f"--flagfile={path}"], Config)[0]).keep_fractions for path in paths} == {"1"}
