import functools
import itertools
import json
from pathlib import Path

import chex
import numpy as np
import pytest
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from tiny import BATCH_NORM_KEYS, make_resnet_tensors

from jaxls.errors import InputError
from jaxls.kernels.backend import MATMUL_BACKEND, XLA_BACKEND
from jaxls.models import hub
from jaxls.models.hub import is_pretrained
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec, find_model_family
from jaxls.models.spec import ModelRequest
from tests.models.references import BLOCK_TYPES, IMAGES, read_reference

WEIGHTS_PATH = "tiny.safetensors"


def reference_logits(tensors, images, conv_norm, max_pool):
    """timm's forward pass, on (N, C, H, W)."""

    def layer(maps, conv, norm, stride):
        return conv_norm(
            maps, tensors[f"{conv}.weight"], stride, *(tensors[f"{norm}.{name}"] for name in BATCH_NORM_KEYS)
        )

    maps = max_pool(layer(images, "conv1", "bn1", 2).clip(0))
    count = 3 if "layer1.0.conv3.weight" in tensors else 2
    for stage, index in itertools.product(range(1, 5), range(6)):
        if f"{(block := f'layer{stage}.{index}')}.conv1.weight" not in tensors:
            continue
        shortcut, stride = maps, 2 if stage > 1 and index == 0 else 1
        if f"{block}.downsample.0.weight" in tensors:
            shortcut = layer(maps, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        for number in range(1, count + 1):
            maps = layer(maps, f"{block}.conv{number}", f"{block}.bn{number}", stride if number == count - 1 else 1)
            maps = (maps + shortcut if number == count else maps).clip(0)
    return maps.mean((2, 3)) @ tensors["fc.weight"].T + tensors["fc.bias"]


def numpy_logits(tensors, images):
    def windows(maps, size, stride):
        padded = np.pad(maps, [(0, 0)] * 2 + [(size // 2,) * 2] * 2)
        return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def conv_norm(maps, kernel, stride, *statistics):
        groups = maps.shape[1] // kernel.shape[1]
        parts = map(np.split, (windows(maps, kernel.shape[2], stride), kernel), (groups, groups), (1, 0), strict=True)
        maps = np.concatenate(list(map(functools.partial(np.einsum, "nchwij,fcij->nfhw"), *parts, strict=True)), 1)
        mean, variance, scale, bias = (values[:, None, None] for values in statistics)
        return (maps - mean) / np.sqrt(variance + 1e-5) * scale + bias

    return reference_logits(tensors, np.moveaxis(images, 3, 1), conv_norm, lambda maps: windows(maps, 3, 2).max((4, 5)))


def compute_logits(name, tensors, images, backend):
    model = create_model_spec(ModelRequest(name)).build(images, 4, ComputeConfig(backend), 0)
    model.set_attributes(use_running_average=True)
    _, features = nnx.jit(lambda model, images: model.compute_outputs(images))(model, images)
    return np.asarray(features) @ tensors["fc.weight"].T + tensors["fc.bias"]


@pytest.mark.parametrize("block_type", BLOCK_TYPES)
@pytest.mark.parametrize("backend", [MATMUL_BACKEND, XLA_BACKEND], ids=["matmul", "xla"])
def test_pretrained_with_each_block_type_matches_pytorch(block_type, backend):
    save_file(tensors := make_resnet_tensors(block_type), WEIGHTS_PATH)
    expected = read_reference(f"{block_type} logits")
    assert_allclose(compute_logits(WEIGHTS_PATH, tensors, IMAGES, backend), expected, atol=1e-4)


def test_pretrained_with_grayscale_images_and_float16_data_parallel_file_matches_pytorch():
    tensors, gray = make_resnet_tensors(), IMAGES[..., :1]
    save_file({f"module.{key}": value.astype(np.float16) for key, value in tensors.items()}, WEIGHTS_PATH)
    assert_allclose(
        compute_logits(WEIGHTS_PATH, tensors, gray, XLA_BACKEND), numpy_logits(tensors, gray.repeat(3, 3)), atol=2e-2
    )


def test_pretrained_from_hub_is_rebuilt_from_its_architecture_without_files(monkeypatch):
    save_file(tensors := make_resnet_tensors("grouped"), WEIGHTS_PATH)
    files = {("timm/tiny", "model.safetensors"): WEIGHTS_PATH, ("timm/tiny", "config.json"): "config.json"}
    Path("config.json").write_text(
        json.dumps({"architecture": "resnet34", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}})
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    spec = create_model_spec(ModelRequest("timm/tiny"))
    assert_array_equal(spec.normalization[:2], np.full((2, 3), 127.5))
    loaded = spec.build(IMAGES, 4, ComputeConfig(XLA_BACKEND), 0)
    assert_array_equal(loaded.stem.norm.mean[...], tensors["bn1.running_mean"])
    files.clear()
    assert create_model_spec(ModelRequest("timm/tiny")).architecture == spec.architecture  # a process fetches once
    hub._download.cache_clear()
    rebuilt = create_model_spec(ModelRequest("timm/tiny", architecture=spec.architecture)).build(
        IMAGES, 4, ComputeConfig(XLA_BACKEND), 0
    )
    chex.assert_trees_all_equal_shapes(nnx.state(rebuilt), nnx.state(loaded))
    with pytest.raises(InputError, match="cannot fetch timm/tiny"):
        create_model_spec(ModelRequest("timm/tiny"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"conv1.weight": None}, "no 7×7 conv1"),
        ({"layer2.0.bn1.running_var": None}, "layer2.0.bn1.running_var is missing"),
        (
            {"layer2.1.conv1.weight": np.ones((16, 16, 1, 1))},
            "layer2.1.conv1.weight is missing or has an unexpected shape",
        ),
        ({"layer1.0.se.fc1.weight": np.ones(2)}, "unexpected tensor layer1.0.se.fc1.weight"),
    ],
)
def test_pretrained_with_unsupported_tensors_raises(overrides, message):
    save_file(
        {key: value for key, value in (make_resnet_tensors() | overrides).items() if value is not None}, WEIGHTS_PATH
    )
    with pytest.raises(InputError, match=message):
        create_model_spec(ModelRequest(WEIGHTS_PATH)).build(IMAGES, 4, ComputeConfig(XLA_BACKEND), 0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur50"}, "names the architecture resnetblur50"),
        ({"architecture": "resnetaa50"}, "names the architecture resnetaa50"),
        ({"architecture": "resnet50", "model_args": {"act_layer": "silu"}}, "sets act_layer=silu"),
        ({"architecture": "resnet50", "global_pool": "max"}, "sets global_pool=max"),
        ({"pretrained_cfg": {"std": [0, 0, 0]}}, "cannot read the config"),
        ([], "cannot read the config"),
    ],
)
def test_pretrained_with_unsupported_or_malformed_config_raises(config, message):
    save_file(make_resnet_tensors(), "model.safetensors")
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        create_model_spec(ModelRequest("model.safetensors"))


def test_pretrained_with_missing_or_truncated_file_or_other_width_raises():
    with pytest.raises(InputError, match="cannot read tiny"):
        create_model_spec(ModelRequest(WEIGHTS_PATH))
    save_file(make_resnet_tensors(), WEIGHTS_PATH)
    with pytest.raises(InputError, match="--width"):
        create_model_spec(ModelRequest(WEIGHTS_PATH, 0.5))
    Path(WEIGHTS_PATH).write_bytes(Path(WEIGHTS_PATH).read_bytes()[:-10])
    with pytest.raises(InputError, match="not a valid safetensors file"):
        create_model_spec(ModelRequest(WEIGHTS_PATH))


def test_model_names_resolve_to_the_expected_family():
    names = ["resnet18", "timm/resnet18.a1_in1k", r"C:\nets\a.SAFETENSORS", "nets.small:build"]
    assert [is_pretrained(name) for name in names] == [False, True, True, False]
    assert [find_model_family(name).is_user_code for name in names] == [False, False, False, True]
