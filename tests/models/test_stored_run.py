import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxls
from jaxls.cli.command import run_command
from jaxls.data.preprocessing import Normalization
from jaxls.errors import InputError
from jaxls.kernels.backend import XLA_BACKEND
from jaxls.main import main
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest
from jaxls.models.variables import ModelVariables
from jaxls.storage import schema
from tests.models.references import write_transformer

COMPUTE = ComputeConfig(XLA_BACKEND)


def build_arrays(spec, sample, seed):
    model = spec.build(sample.astype(np.float32), 3, COMPUTE, seed)
    variables = ModelVariables.from_model(model, spec.normalization or Normalization(*np.ones((2, sample.shape[-1]))))
    return schema.encode_arrays(variables, schema.VARIABLE_KEYS)


def write_run(directory, name, input_shape):
    """Writes the files that `--model=RUN` reads, with random arrays, and returns those."""
    rng = np.random.default_rng(0)
    arrays = build_arrays(create_model_spec(ModelRequest(name, 0.125)), rng.normal(size=(2, *input_shape)), 0)
    arrays = {key: rng.normal(size=value.shape).astype(np.float32) for key, value in arrays.items()}
    Path(directory).mkdir(parents=True)
    description = {"settings": {"model": name, "width": 0.125}, "architecture": None, "input_shape": input_shape}
    Path(directory, "run.json").write_text(json.dumps(description))
    Path(directory, "result.json").write_text("{}")
    save_file(arrays, Path(directory, "model.safetensors"))
    return arrays


@pytest.mark.parametrize("name", ["speednet", "resnet20"])
def test_stored_run_of_a_comparison_at_another_size_keeps_all_but_the_head(name):
    expected = write_run("comparison/best", name, (70, 70, 3))
    Path("comparison/comparison.json").touch()
    arrays = build_arrays(create_model_spec(ModelRequest("comparison")), np.ones((2, 8, 8, 3)), 1)
    changed_keys = [key for key, value in expected.items() if not np.array_equal(arrays[key], value)]
    assert changed_keys == ["params.head.bias", "params.head.kernel"]


def test_stored_run_that_is_unsuitable_raises(reference_run):
    with pytest.raises(InputError, match="built-in or pretrained image model, not tiny:Net"):
        create_model_spec(ModelRequest(str(reference_run)))
    write_run("run", "resnet20", (8, 8, 1))
    with pytest.raises(InputError, match="trained on grayscale"):
        build_arrays(create_model_spec(ModelRequest("run")), np.ones((2, 8, 8, 3)), 0)
    Path("run/result.json").write_text('{"model_checksum": "0"}')
    with pytest.raises(InputError, match="is damaged"):
        create_model_spec(ModelRequest("run"))
    Path("run/result.json").unlink()
    with pytest.raises(InputError, match="requires a complete run"):
        create_model_spec(ModelRequest("run"))


@pytest.mark.slow
def test_stored_run_from_a_fine_tuned_transformer_predicts_without_its_sources(flags):
    tensors = write_transformer("dinov2")
    common_flags = [flags[0], "--image_size=8", "--optimizer=adamw", "--epochs=1", "--batch_size=40"]
    assert run_command(main, [*common_flags, "--model=checkpoint", "--workdir=first"]) == 0
    first = load_file("first/model.safetensors")
    assert 0 < np.abs(first["params.blocks.0.mlp_norm_bias"] - tensors["dinov2.encoder.layer.0.norm2.bias"]).max() < 0.1
    shutil.rmtree("checkpoint")

    assert run_command(main, [*common_flags, "--model=first", "--freeze_backbone", "--workdir=second"]) == 0
    for key, value in load_file("second/model.safetensors").items():
        assert np.array_equal(value, first[key]) != key.startswith("params.head"), key
    shutil.rmtree("first")

    logits = jaxls.load_run("second").compute_logits(tiny.make_images_and_labels(101, seed=1)[0])
    assert_allclose(logits, np.load("second/predictions.npz")["test_logits"], atol=1e-3)
