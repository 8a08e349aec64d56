import json
import logging
from pathlib import Path
from unittest import mock

import jax
import pytest
from tiny import read_run, snapshot_files

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.training.step import train_step
from jaxls.training.trainer import Trainer


def test_compare_with_added_methods_pairs_seeds_and_trains_only_pending_runs(
    flags, reference_run, capsys, caplog, monkeypatch, tmp_path
):
    base_flags = [*flags, "--workdir=comparison", "--validation_fraction=0", "--methods=ols", "--notune", "--nobest"]
    original_run = Trainer.run

    def run_and_clear_first_seed_logs(trainer, config, progress):
        if config.seed == 1:
            assert "Compiling" in caplog.text
            caplog.clear()
        original_run(trainer, config, progress)

    with monkeypatch.context() as patch, jax.log_compiles(), caplog.at_level(logging.WARNING):
        patch.setattr(Trainer, "run", run_and_clear_first_seed_logs)
        assert run_command(compare.main, [*base_flags, "--seeds=2"]) == 0
    assert "Compiling" not in caplog.text
    hashes = [
        read_run(workdir)[0]["params_sha256"]
        for workdir in (reference_run, "comparison/ols-seed0", "comparison/ols-seed1")
    ]
    assert hashes[0] == hashes[1] != hashes[2]

    Path("custom.py").write_text("import jaxls\nsame = lambda: jaxls.ols()\nbad = lambda: lambda _, b: b.labels / 0")
    monkeypatch.syspath_prepend(tmp_path)
    before = snapshot_files("comparison/ols-seed1")
    extended_flags = [*base_flags, "--methods=custom:bad", "--methods=custom:same", "--seeds=2"]
    assert run_command(compare.main, extended_flags) == 0
    output = capsys.readouterr().out
    assert "4 of 6 runs pending" in output
    assert "custom:bad, seed 1: diverged" in output
    assert "no detectable difference" in output
    assert "holds at the learning rate 0.1 only" in output
    assert snapshot_files("comparison/ols-seed1") == before
    result, _ = read_run(next(Path("comparison").glob("custom_same-*-seed1")))
    assert result["test_nll"] == pytest.approx(read_run("comparison/ols-seed1")[0]["test_nll"], rel=1e-4)
    assert run_command(compare.main, extended_flags) == 0
    assert "0 of 6 runs pending" in capsys.readouterr().out
    assert run_command(compare.main, [*extended_flags, "--epochs=4"]) == 2
    assert "--epochs is 4 here and 3 there" in capsys.readouterr().err


def test_compare_with_value_list_selects_on_validation_split(flags, capsys):
    arguments = [*flags, "--workdir=comparison", "--methods=uniform,epsilon=1,0.1", "--seeds=1", "--notune", "--nobest"]
    assert run_command(compare.main, arguments) == 0
    assert "`uniform` was chosen" in capsys.readouterr().out
    assert json.loads(Path("comparison/summary.json").read_text())
    assert "--methods=uniform,epsilon=1,0.1" in Path("comparison/report.html").read_text(encoding="utf-8")


def test_compare_by_default_tunes_a_network_without_compiling_again(flags, capsys):
    arguments = [
        *flags,
        "--workdir=comparison",
        "--methods=uniform",
        "--seeds=2",
        "--epochs=1",
        "--learning_rate=0.01,0.1",
    ]
    with mock.patch("jaxls.training.step_factory.train_step", wraps=train_step) as traced_step:
        assert run_command(compare.main, arguments) == 0
    assert traced_step.call_count == 2  # once more for best/, which has more training examples
    output = capsys.readouterr().out
    assert output.index("at least 6 runs (4 to tune, 1 to test, 1 for best/)") < output.index("run 1/2")
    (row,) = json.loads(Path("comparison/summary.json").read_text())["methods"]
    name = f"comparison/{row['method']}-lr{row['learning_rate']}"
    accuracies = [read_run(path)[0]["validation_accuracy"] for path in Path("comparison").glob("*-seed0")]
    assert len(accuracies) >= 4 and read_run(f"{name}-seed0")[0]["validation_accuracy"] == max(accuracies)
    assert row["measures"]["error"]["by_seed"][1] == 1 - read_run(f"{name}-seed1")[0]["test_accuracy"]
    assert "validation_accuracy" not in jaxls.load_run("comparison").result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods=hard,ols", "give each method its own --methods"),
        ("--methods=hard --methods=osl", "did you mean 'ols'"),
        ("--methods=uniform,epsilon=0.1,2", "epsilon must be at most 1"),
        ("--methods=uniform,epsilon=0.1,0.2 --validation_fraction=0", "needs a validation split"),
        ("--validation_fraction=0", "or add --notune"),
        ("--learning_rate=0.1,x", "comma-separated positive numbers"),
        ("--learning_rate=0.1,1 --notune", "is a grid"),
        ("--seeds=0", "--seeds must be at least 1"),
        ("--seeds=1000000000", "the limit is 10,000"),
    ],
)
def test_compare_with_invalid_flags_exits_before_training(flags, arguments, message, capsys):
    assert run_command(compare.main, [*flags, *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()
