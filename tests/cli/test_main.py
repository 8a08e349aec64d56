import csv
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from tiny import read_run, snapshot_files

import jaxls
from jaxls.cli.command import run_command
from jaxls.main import main
from jaxls.storage.workdir import lock_directory
from jaxls.training.compiled_steps import CompiledSteps


@pytest.mark.slow
def test_quickstart_in_a_subprocess_is_accurate_and_writes_its_outputs():
    command = [sys.executable, "-m", "jaxls.main", "--flagfile=quickstart.flags"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    (workdir,) = Path("runs").iterdir()
    result, history = read_run(workdir)
    assert result["test_accuracy"] >= 0.97
    assert result["test_accuracy"] == history[-1]["test_accuracy"]
    assert str(workdir) in process.stdout
    assert f"calibration error {result['test_ece_scaled']:.1%} at temperature" in process.stdout
    assert result["test_ece_scaled"] < 0.03 < result["test_ece"]
    assert "images/s" in process.stdout
    assert "\r" not in process.stdout + process.stderr
    assert all(
        (workdir / name).read_bytes().startswith(b"\x89PNG")
        for name in ("curves.png", "confusions.png", "soft_labels.png")
    )
    soft_labels = np.load(workdir / "soft_labels.npy")
    assert_allclose(soft_labels.sum(1), 1, rtol=1e-5)
    assert (soft_labels.diagonal() > 0.5).all()


def test_main_when_complete_stores_the_result_history_and_last_checkpoints(reference_run):
    result, history = read_run(reference_run)
    test_keys = {f"test_{name}" for name in ("accuracy", "top5_accuracy", "nll", "brier", "ece", "aurc")}
    assert {*test_keys, "images_per_second", "compile_seconds", "train_seconds", "params_sha256"} <= set(result)
    assert [record["epoch"] for record in history] == [1, 2, 3]
    assert sorted(path.name for path in (reference_run / "checkpoints").iterdir()) == ["22", "23", "24"]


def test_main_with_watch_examples_changes_only_intermediate_metrics(flags, reference_run):
    assert run_command(main, [*flags, "--workdir=sampled", "--watch_examples=7"]) == 0
    (result, history), (expected, expected_history) = read_run("sampled"), read_run(reference_run)
    for key in ("params_sha256", "test_accuracy", "test_nll"):
        assert result[key] == expected[key]
    assert history[-1]["test_nll"] == expected_history[-1]["test_nll"]
    for record, expected_record in zip(history[:-1], expected_history[:-1], strict=True):
        assert record["test_nll"] != expected_record["test_nll"]
        assert 7 * record["test_accuracy"] == pytest.approx(round(7 * record["test_accuracy"]))


@pytest.mark.slow
def test_main_with_progressive_resizing_compiles_in_the_first_epoch_and_writes_a_profile(flags, monkeypatch, caplog):
    run_steps = CompiledSteps.run_steps

    def run_steps_and_clear_log(steps, state, *arguments):
        if int(state.step) == 2:
            assert "Compiling" in caplog.text
            caplog.clear()
        return run_steps(steps, state, *arguments)

    monkeypatch.setattr(CompiledSteps, "run_steps", run_steps_and_clear_log)
    monkeypatch.setattr("jaxls.data.batch_plan._MIN_SCALED_SIDE", 2)
    monkeypatch.setattr("jaxls.models.speednet._WIDTHS", (64,))
    overrides = ["--model=speednet", "--width=0.02", "--scales=0.5,1", "--batch_size=96", "--smoothing=hard", "--tta"]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert run_command(main, [*flags, *overrides, "--profile_steps=1", "--workdir=run"]) == 0
    assert "Compiling" not in caplog.text
    assert list(Path("run/profile").rglob("*.xplane.pb"))
    # One image takes XLA's convolutions in float32.
    logits = jaxls.load_run("run").compute_logits(tiny.make_images_and_labels(101, seed=1)[0][:1])
    assert logits == pytest.approx(np.load("run/predictions.npz")["test_logits"][:1], abs=1e-4)


@pytest.mark.parametrize(
    ("extra_flags", "status", "messages"),
    [
        (["--data_dir=elsewhere", "--parallel=shard_map"], 0, ["already complete", "Test accuracy"]),
        (["--epochs=4", "--smoothing=hard"], 2, ["--epochs is 4 here and 3 there", "--smoothing is hard here and ols"]),
        (["--train_examples=100"], 2, ["--train_examples is 100 here and None there"]),
    ],
)
def test_main_on_a_complete_run_overwrites_nothing(reference_run, flags, extra_flags, status, messages, capsys):
    original_files = snapshot_files(reference_run)
    assert run_command(main, [*flags, f"--workdir={reference_run}", *extra_flags]) == status
    output = "".join(capsys.readouterr())
    assert all(message in output for message in messages)
    assert snapshot_files(reference_run) == original_files


def test_main_with_new_metrics_and_no_checkpoint_keeps_the_model_and_earlier_metrics(reference_run, flags):
    shutil.copytree(reference_run, "run", ignore=shutil.ignore_patterns("checkpoints"))
    model_mtime, command = Path("run/model.safetensors").stat().st_mtime_ns, [*flags, "--workdir=run"]
    np.save("votes.npy", 7 * np.eye(3)[np.arange(101) % 3])
    assert run_command(main, [*command, "--tta", "--human_votes=votes.npy", "--attacks=fgsm"]) == 0
    assert run_command(main, [*command, "--attacks=pgd", "--attack_steps=5", "--attack_epsilon=0.03"]) == 0
    (original, _), (extended, _) = read_run(reference_run), read_run("run")
    assert Path("run/model.safetensors").stat().st_mtime_ns == model_mtime
    assert not Path("run/checkpoints").exists()
    assert extended["test_human_cross_entropy"] == pytest.approx(original["test_nll"])
    assert extended["test_accuracy_tta"] > 0.5
    assert max(extended["test_accuracy_pgd"], extended["test_accuracy_fgsm"]) < original["test_accuracy"] - 0.1
    assert "--attacks=fgsm,pgd" in Path("run/run.flags").read_text()

    np.save("votes.npy", np.ones((101, 3)))
    assert run_command(main, [*command, "--human_votes=votes.npy", "--attacks=fgsm", "--attack_epsilon=0"]) == 0
    replaced, _ = read_run("run")
    assert replaced["test_human_cross_entropy"] > extended["test_human_cross_entropy"]
    assert replaced["test_accuracy_fgsm"] == original["test_accuracy"]
    assert replaced["replaced_metrics"][1]["test_accuracy_fgsm"] == extended["test_accuracy_fgsm"]


def test_main_with_an_indivisible_batch_size_rounds_it_up_and_keeps_it_on_resume(flags, monkeypatch, capsys):
    command = [*flags, "--batch_size=22", "--epochs=1", "--workdir=run"]
    assert run_command(main, command) == 0
    assert "8 steps of 24 (--batch_size=22 does not fit) on 4 x cpu" in capsys.readouterr().out
    Path("run/result.json").unlink()
    monkeypatch.setattr("jaxls.training.trainer.find_devices", lambda _: jax.devices()[:1])
    assert run_command(main, command) == 0
    assert "8 steps of 24 (--batch_size=22 does not fit) on 1 x cpu" in capsys.readouterr().out


def test_main_with_default_flip_learns_classes_that_are_mirror_images(capsys):
    images, labels = tiny.make_images_and_labels(300)[0], np.arange(300) % 2
    images[:, :, 0] = 255
    images[labels == 1] = images[labels == 1, :, ::-1]
    np.savez("arrows.npz", x_train=images, y_train=np.array(["left", "right"])[labels])
    arguments = ["--dataset=arrows.npz", "--model=tiny:Net", "--batch_size=24", "--epochs=3", "--shift=0"]
    assert run_command(main, [*arguments, "--workdir=run"]) == 0
    assert read_run("run")[0]["test_accuracy"] == 1
    assert "2 classes: left, right\nImages: 240 train, 60 test\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", "user data", "not from a jaxls run"),
        ("model.safetensors", "user data", "not from a jaxls run"),
        ("run.json", '{"format_version": 4, "settings": {}}', "format 4"),
    ],
)
def test_main_with_an_unrelated_or_newer_workdir_fails_and_keeps_its_files(flags, name, content, message, capsys):
    Path(name).write_text(content)
    assert run_command(main, [*flags, "--workdir=."]) == 2
    assert message in capsys.readouterr().err
    assert Path(name).read_text() == content


def test_main_with_a_locked_workdir_fails(flags, capsys):
    with lock_directory(Path("run")):
        assert run_command(main, [*flags, "--workdir=run"]) == 75
    assert "is busy" in capsys.readouterr().err


def test_main_with_period_steps_calls_end_epoch_of_a_custom_method_once_per_period(flags, tmp_path, monkeypatch):
    Path("custom.py").write_text(
        """
import jax.numpy as jnp, jaxls
def counter(start):
    return jaxls.method(
        lambda periods, batch: batch.labels,
        init_fn=lambda task: jnp.array([start, task.num_epochs]),
        end_epoch_fn=lambda periods: periods.at[0].add(1),
        soft_labels_fn=lambda periods: jnp.resize(periods, (3, 3)),
    )
"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert run_command(main, [*flags, "--smoothing=custom:counter,start=100", "--period_steps=5", "--workdir=run"]) == 0
    assert np.load("run/soft_labels.npy")[0, :2].tolist() == [104, 5]


def test_main_with_wrong_train_labels_ranks_them_first_and_keeps_the_test_labels(flags):
    labels = np.arange(200) % 3
    labels[::10] = (labels[::10] + 1) % 3
    np.savetxt("labels.txt", labels, fmt="%d")
    overrides = ["--train_labels=labels.txt", "--validation_fraction=0.2", "--epochs=8"]
    assert run_command(main, [*flags, *overrides, "--workdir=run"]) == 0
    with open("run/suspects.csv", encoding="utf-8-sig") as file:
        top_suspects = list(csv.DictReader(file))[:10]
    assert sum(int(row["example"]) % 10 == 0 for row in top_suspects) >= 6  # chance level is 1
    result, history = read_run("run")
    assert 0 < result["noise_memorised"] < result["test_accuracy"]
    assert result["validation_accuracy"] == history[-1]["validation_accuracy"]
    assert "test_accuracy" not in history[-1]
    assert result["temperature_split"] == "test"  # some validation labels are known to be wrong
    assert (np.load("run/predictions.npz")["test_labels"] == np.arange(101) % 3).all()
