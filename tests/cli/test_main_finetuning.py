from pathlib import Path

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxls
from jaxls.cli.command import run_command
from jaxls.evaluation.metrics import log_probabilities
from jaxls.main import main


@pytest.mark.parametrize("freeze_backbone", [False, True])
@pytest.mark.slow
def test_finetune_preset_freezes_norms_and_predicts_without_the_pretrained_file(flags, freeze_backbone):
    save_file(tensors := tiny.make_resnet_tensors(), "tiny.safetensors")
    overrides = [
        "--model=tiny.safetensors",
        f"--freeze_backbone={freeze_backbone}",
        "--precision=float32",
        "--workdir=run",
    ]
    assert run_command(main, ["--flagfile=finetune-resnet.flags", flags[0], *overrides]) == 0
    assert tiny.read_run("run")[0]["test_accuracy"] > 0.5

    trained_tensors = load_file("run/model.safetensors")
    assert_allclose(trained_tensors["statistics.stem.norm.mean"], tensors["bn1.running_mean"], atol=1e-5)
    assert np.array_equal(trained_tensors["params.stem.norm.bias"], tensors["bn1.bias"]) == freeze_backbone

    Path("tiny.safetensors").unlink()
    assert run_command(main, ["--flagfile=run/run.flags", "--workdir=run"]) == 0
    temperature = tiny.read_run("run")[0]["temperature"]
    probabilities = jaxls.load_run("run")(tiny.make_images_and_labels(101, seed=1)[0])
    assert_allclose(
        np.log(probabilities), log_probabilities(np.load("run/predictions.npz")["test_logits"], temperature), atol=1e-3
    )
