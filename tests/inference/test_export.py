import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

from jaxls.cli.command import run_command
from jaxls.data.preprocessing import Normalization
from jaxls.export import main
from jaxls.inference.stored_model import load_stored_model
from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.layers import ComputeConfig, get_eval_graph
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest
from jaxls.models.variables import ModelVariables
from tests.models import references
from tests.models.test_pretrained import numpy_logits

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
VECTORS = np.float32([[1, np.nan, 3], [4, 5, np.nan], [0, -2, 7]])
STABLEHLO_SCRIPT = """
import sys, pathlib, jax, numpy as np
sys.modules["jaxls"] = sys.modules["flax"] = sys.modules["tiny"] = None
model, images = jax.export.deserialize(pathlib.Path("model").read_bytes()), np.load("images.npy")
np.save("probabilities.npy", np.concatenate([model.call(images[:1]), model.call(images[1:])]))
"""


@pytest.fixture
def export_model(reference_run, monkeypatch):
    """Returns a function that exports a model with a random head to ./output, and returns its probabilities."""

    def export_model(name, format_name, inputs, width=1):
        spec, rng = create_model_spec(ModelRequest(name, width)), np.random.default_rng(0)
        normalization = spec.normalization or Normalization(np.float32([1, 2, 3]), np.float32([50, 60, 70]))
        sample = np.asarray(normalization.apply(inputs))
        model = spec.build(sample, 3, ComputeConfig(XLA_BACKEND), 0)
        for variable in (model.head.kernel, model.head.bias):
            variable.set_value(jnp.asarray(rng.normal(0, len(model.head.kernel) ** -0.5, variable.shape), jnp.float32))
        variables = jax.device_get(ModelVariables.from_model(model, normalization))
        stored = load_stored_model(reference_run)
        shapes = {"stored_shape": list(inputs.shape[1:]), "input_shape": list(sample.shape[1:])}
        description = dataclasses.replace(stored.description, **shapes)
        stored = stored._replace(description=description, spec=spec, model=model, variables=variables, temperature=2)
        monkeypatch.setattr("jaxls.inference.exporter.load_stored_model", lambda *_: stored)
        assert run_command(main, ["--workdir=run", f"--format={format_name}", "--output=output"]) == 0
        return softmax(jax.jit(variables.merge(get_eval_graph(model)).__call__)(sample) / 2, 1)

    return export_model


def read_checkpoint():
    return load_file("output/model.safetensors"), json.loads(Path("output/config.json").read_text())


def normalize_pixels(config):
    return np.float32((IMAGES / 255 - config["pretrained_cfg"]["mean"]) / config["pretrained_cfg"]["std"])


def test_export_stablehlo_of_a_comparison_gives_the_run_probabilities_without_jaxls(reference_run):
    Path("comparison").mkdir()
    Path("comparison/comparison.json").touch()
    Path("comparison/best").symlink_to(reference_run)
    assert run_command(main, ["--workdir=comparison", "--output=model"]) == 0
    np.save("images.npy", tiny.make_images_and_labels(101, seed=1)[0])
    subprocess.run([sys.executable, "-c", STABLEHLO_SCRIPT], check=True)
    logits, temperature = (
        np.load(reference_run / "predictions.npz")["test_logits"],
        tiny.read_run(reference_run)[0]["temperature"],
    )
    assert_allclose(np.load("probabilities.npy"), softmax(logits / temperature, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "inputs", "width"),
    [
        ("speednet", IMAGES, 0.05),
        ("resnet.safetensors", IMAGES[..., :1], 1),
        ("checkpoint", IMAGES, 1),
        ("mlp", VECTORS, 1),
    ],
    ids=["speednet", "grayscale", "transformer", "vectors"],
)
def test_export_stablehlo_of_each_family_matches_the_model(export_model, name, inputs, width):
    save_file(tiny.make_resnet_tensors(), "resnet.safetensors")
    references.write_transformer("dinov2")
    expected = export_model(name, "stablehlo", inputs, width)
    assert_allclose(jax.export.deserialize(Path("output").read_bytes()).call(inputs), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_export_safetensors_of_vectors_matches_the_model_in_numpy(export_model, name):
    expected = export_model(name, "safetensors", VECTORS)
    tensors, config = read_checkpoint()
    features = VECTORS[:, config["columns"]].clip(config["low"], config["high"])
    outputs = np.nan_to_num((features - config["mean"]) / config["std"]) @ tensors["0.weight"].T + tensors["0.bias"]
    logits = outputs if name == "linear" else outputs.clip(0) @ tensors["2.weight"].T + tensors["2.bias"]
    assert_allclose(softmax(logits, 1), expected, atol=1e-5)


def test_export_safetensors_of_a_resnet_matches_the_model_in_numpy(export_model):
    save_file(tiny.make_resnet_tensors("grouped"), "resnet.safetensors")
    expected = export_model("resnet.safetensors", "safetensors", IMAGES)
    tensors, config = read_checkpoint()
    assert_allclose(softmax(numpy_logits(tensors, normalize_pixels(config)), 1), expected, atol=1e-5)
    assert config["model_args"] == {
        "cardinality": 2,
        "base_width": 32,
        "layers": [1, 2],
        "channels": [8, 16],
        "in_chans": 3,
    }


@pytest.mark.parametrize("name", references.TRANSFORMER_CONFIGS)
@pytest.mark.slow
def test_export_safetensors_of_a_transformer_has_the_source_tensors_and_the_same_probabilities(export_model, name):
    source_tensors = references.write_transformer(name)
    expected = export_model("checkpoint", "safetensors", IMAGES)
    tensors, _ = read_checkpoint()
    assert tensors.keys() == source_tensors.keys()
    changed_keys = [key for key, value in tensors.items() if not np.array_equal(value, source_tensors[key])]
    assert all(re.search("pos|cls_token|mask_token|head|classifier", key) for key in changed_keys)

    spec = create_model_spec(ModelRequest("output"))
    images = spec.normalization.apply(IMAGES)
    features = nnx.jit(lambda model: model.compute_features(images))(
        spec.build(images, 3, ComputeConfig(XLA_BACKEND), 0)
    )
    head = "head" if "timm" in name else "classifier"
    logits = np.asarray(features) @ tensors[f"{head}.weight"][:, :8].T + tensors[f"{head}.bias"]
    assert_allclose(softmax(logits, 1), expected, atol=1e-5)


def test_export_with_bad_input_writes_nothing(reference_run, capsys):
    Path("existing").write_text("kept")
    for arguments, message in [
        (["--output=existing"], "already exists"),
        (["--output=new", "--format=safetensors"], "--model=tiny:Net; use --format=stablehlo"),
        (["--output=new", "--format=onnx"], "convert --format=safetensors"),
        (["--output=new", "--workdir=absent"], "holds no run"),
        ([], "are required"),
    ]:
        assert run_command(main, [f"--workdir={reference_run}", *arguments]) != 0
        assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("existing", "kept")]


@pytest.mark.parametrize("name", [*references.TRANSFORMER_CONFIGS, "resnet18"])
def test_export_safetensors_in_timm_or_transformers_matches_the_model(export_model, name):
    """Needs the `peers` extra. The tests above cover the tensors without it."""
    torch, timm, transformers = map(pytest.importorskip, ("torch", "timm", "transformers"))
    images = IMAGES.repeat(9, 1).repeat(9, 2) if name == "resnet18" else IMAGES  # for a 7×7 stem
    if name == "resnet18":
        expected = export_model(name, "safetensors", images)
    else:
        references.write_transformer(name)
        expected = export_model("checkpoint", "safetensors", images)
    if "architecture" in read_checkpoint()[1]:
        model = timm.create_model("local-dir:output", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        logits = model(torch.stack([transform(Image.fromarray(image)) for image in images]))
    else:
        inputs = transformers.AutoImageProcessor.from_pretrained("output")(list(images), return_tensors="pt")
        logits = transformers.AutoModelForImageClassification.from_pretrained("output")(**inputs).logits
    assert_allclose(logits.softmax(1).detach(), expected, atol=1e-5)
