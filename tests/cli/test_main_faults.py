"""After any fault, rerunning the command gives the weights of an uninterrupted reference run."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tiny import read_run, snapshot_files

import jaxls
from jaxls.cli.command import run_command
from jaxls.main import main
from jaxls.training.compiled_steps import CompiledSteps


def assert_matches_reference(workdir, reference_run):
    (result, history), (expected, expected_history) = read_run(workdir), read_run(reference_run)
    assert result["params_sha256"] == expected["params_sha256"]
    assert [record["train_loss"] for record in history] == [record["train_loss"] for record in expected_history]
    assert Path(workdir, "suspects.csv").read_bytes() == (reference_run / "suspects.csv").read_bytes()


def inject_at_step(step, action, monkeypatch):
    run_steps = CompiledSteps.run_steps

    def run_steps_with_fault(steps, state, *arguments):
        new_state = action(state) if int(state.step) == step else None
        return run_steps(steps, new_state or state, *arguments)

    monkeypatch.setattr(CompiledSteps, "run_steps", run_steps_with_fault)


@pytest.fixture
def incomplete_run(reference_run):
    shutil.copytree(reference_run, "run")
    Path("run/result.json").unlink()


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_main_on_a_mid_epoch_signal_saves_and_resumes(flags, reference_run, signal_number, status, monkeypatch, capsys):
    inject_at_step(10, lambda state: os.kill(os.getpid(), signal_number), monkeypatch)
    assert run_command(main, [*flags, "--workdir=run"]) == status
    Path("run/metrics.jsonl").write_text('{"epoch": 1, "train_lo')
    assert run_command(main, ["--flagfile=run/run.flags", "--workdir=run"]) == 0
    assert "Resuming at step 11 of 24" in capsys.readouterr().out
    assert_matches_reference("run", reference_run)


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "missing"])
@pytest.mark.usefixtures("incomplete_run")
def test_resume_with_a_damaged_checkpoint_uses_the_previous_one(flags, reference_run, damage, capsys):
    largest_path = max(Path("run/checkpoints/24/state").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = largest_path.read_bytes()
    largest_path.unlink()
    if damage != "missing":
        largest_path.write_bytes(content[:500] + (bytes(2000) + content[2500:] if damage == "zeroed" else b""))
    assert run_command(main, [*flags, "--workdir=run"]) == 0
    assert "24 is damaged; falling back" in capsys.readouterr().out
    assert_matches_reference("run", reference_run)


@pytest.mark.usefixtures("incomplete_run")
def test_resume_with_all_checkpoints_damaged_fails_and_keeps_them(flags, capsys):
    for path in Path("run/checkpoints").glob("*/progress/metadata"):
        path.write_text("{")
    original_files = snapshot_files("run/checkpoints")
    assert run_command(main, [*flags, "--workdir=run"]) == 2
    assert "every checkpoint" in capsys.readouterr().err
    assert snapshot_files("run/checkpoints") == original_files


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), ValueError("UNAVAILABLE: try again")])
@pytest.mark.usefixtures("incomplete_run")
def test_resume_after_a_transient_read_error_keeps_the_checkpoint(flags, reference_run, error, monkeypatch, capsys):
    restore, failures = ocp.StandardCheckpointHandler.restore, [error] * 3

    def restore_after_failures(*arguments):
        if failures:
            raise failures.pop()
        return restore(*arguments)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", restore_after_failures)
    original_files = snapshot_files("run/checkpoints")
    assert run_command(main, [*flags, "--workdir=run"]) == 75
    assert "Nothing was changed" in capsys.readouterr().err
    assert run_command(main, [*flags, "--workdir=run"]) == 0
    assert "damaged" not in capsys.readouterr().out
    assert snapshot_files("run/checkpoints") == original_files


@pytest.mark.usefixtures("incomplete_run")
def test_resume_with_user_files_in_the_workdir_keeps_them(flags):
    shutil.move("run/checkpoints/24", "run/checkpoints/24_best")
    Path("run/checkpoints/20260101").mkdir()
    for path in ("run/checkpoints/20260101/notes.txt", "run/suspects.csv"):
        Path(path).write_text("user data")
    original_files = snapshot_files("run/checkpoints/24_best")
    assert run_command(main, [*flags, "--workdir=run"]) == 0
    assert snapshot_files("run/checkpoints/24_best") == original_files != {}
    assert Path("run/checkpoints/20260101/notes.txt").read_text() == Path("run/suspects.csv").read_text() == "user data"


def damage_file(name):
    path = Path("run", name)
    content = path.read_bytes()
    midpoint = len(content) // 2
    path.write_bytes(
        content[:midpoint] + (bytes(100) + content[midpoint + 100 :] if name == "model.safetensors" else b"")
    )


@pytest.mark.parametrize(
    ("name", "has_checkpoints"),
    [
        *((name, True) for name in ("model.safetensors", "metrics.jsonl", "soft_labels.npy", "result.json")),
        *((name, False) for name in ("predictions.npz", "result.json")),
    ],
)
def test_main_with_a_damaged_output_rebuilds_it_without_training(
    flags, reference_run, name, has_checkpoints, monkeypatch, capsys
):
    shutil.copytree(reference_run, "run", ignore=None if has_checkpoints else shutil.ignore_patterns("checkpoints"))
    damage_file(name)
    monkeypatch.setattr(CompiledSteps, "run_steps", None)
    assert run_command(main, [*flags, "--workdir=run"]) == 0
    assert f"{name} is damaged; rebuilding it" in capsys.readouterr().out
    assert_matches_reference("run", reference_run)
    assert read_run("run")[0]["test_nll_scaled"] == read_run(reference_run)[0]["test_nll_scaled"]
    for output_name in ("model.safetensors", "soft_labels.npy"):
        assert Path("run", output_name).read_bytes() == (reference_run / output_name).read_bytes()
    assert (
        np.load("run/predictions.npz")["test_logits"] == np.load(reference_run / "predictions.npz")["test_logits"]
    ).all()


@pytest.mark.parametrize("name", ["model.safetensors", "metrics.jsonl"])
def test_main_with_a_damaged_output_and_no_checkpoint_names_it_and_writes_nothing(flags, reference_run, name, capsys):
    shutil.copytree(reference_run, "run", ignore=shutil.ignore_patterns("checkpoints"))
    damage_file(name)
    original_files = snapshot_files("run")
    assert run_command(main, [*flags, "--workdir=run", "--tta"]) == 2
    assert f"{name} is damaged, and no checkpoint is left" in capsys.readouterr().err
    assert snapshot_files("run") == original_files


def test_main_with_a_damaged_model_and_no_result_detects_it_from_the_history(flags, reference_run, capsys):
    shutil.copytree(reference_run, "run", ignore=shutil.ignore_patterns("checkpoints", "result.json"))
    path = Path("run/model.safetensors")
    path.write_bytes(path.read_bytes()[:-5000] + bytes(4096) + path.read_bytes()[-904:])
    assert run_command(main, [*flags, "--workdir=run"]) == 2
    assert "model.safetensors is damaged: its test_nll" in capsys.readouterr().err


def test_load_run_with_a_zeroed_model_file_raises(reference_run):
    shutil.copytree(reference_run, "run")
    damage_file("model.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        jaxls.load_run("run")


@pytest.mark.usefixtures("incomplete_run")
def test_resume_with_a_newer_checkpoint_format_fails(flags, capsys):
    path = Path("run/checkpoints/24/progress/metadata")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    assert run_command(main, [*flags, "--workdir=run"]) == 2
    assert "has format 4" in capsys.readouterr().err
    assert path.exists()


def test_save_on_a_full_disk_keeps_the_last_checkpoint(flags, reference_run, monkeypatch, capsys):
    def raise_disk_full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        inject_at_step(
            4, lambda state: patch.setattr(ocp.StandardCheckpointHandler, "finalize", raise_disk_full), patch
        )
        assert run_command(main, [*flags, "--workdir=run", "--checkpoint_seconds=0"]) == 2
    assert "the disk is full" in capsys.readouterr().err
    assert run_command(main, [*flags, "--workdir=run"]) == 0
    assert "Resuming at step" in capsys.readouterr().out
    assert_matches_reference("run", reference_run)
    assert all(path.name.isdecimal() for path in Path("run/checkpoints").iterdir())


def test_save_with_infinite_batch_statistics_and_a_finite_loss_fails(flags, monkeypatch, capsys):
    def inject_infinity(state):
        batch_stats = jax.tree.map(lambda values: values + np.inf, state.variables.batch_stats)
        return state._replace(variables=state.variables._replace(batch_stats=batch_stats))

    inject_at_step(3, inject_infinity, monkeypatch)
    assert run_command(main, [*flags, "--workdir=run", "--checkpoint_seconds=0"]) == 2
    assert "the weights are not finite after step 4" in capsys.readouterr().err
    assert not Path("run/checkpoints/4").exists()


def test_main_with_a_non_finite_loss_names_the_step_and_does_not_save_it(flags, monkeypatch, capsys):
    def inject_zero_std(state):
        normalization = state.variables.normalization._replace(std=0 * state.variables.normalization.std)
        return state._replace(variables=state.variables._replace(normalization=normalization))

    inject_at_step(3, inject_zero_std, monkeypatch)
    assert run_command(main, [*flags, "--workdir=run", "--checkpoint_seconds=0"]) == 2
    assert "not finite at step 4; try a lower --learning_rate" in capsys.readouterr().err
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["1", "2", "3"]
