"""Converts a ResNet's weights from and to the tensor names of timm and torchvision."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxls.errors import InputError
from jaxls.models.hub import Tensors
from jaxls.models.layers import to_device_array
from jaxls.models.resnet import Architecture, ConvNorm, ResNet

# timm's architectures that are plain ResNets. Some others have the same tensors, but add blurring or pooling.
_PLAIN_ARCHITECTURE = re.compile(r"(tv_|gluon_|ssl_|swsl_|ig_)?(resnet\d+(_v1b)?|wide_resnet\d+_2|resnext\d+_\d+x\d+d)")
# timm's constructor arguments that do not affect the features, or that are inferred from the tensor shapes.
_IGNORED_MODEL_ARGUMENTS = {
    *("num_classes", "in_chans", "img_size", "layers", "channels", "cardinality", "base_width"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
}
_DEFAULT_MODEL_ARGUMENTS = {"global_pool": "avg", "output_stride": 32, "act_layer": "relu", "aa_layer": None}


def check_config(config: Mapping[str, Any], name: str) -> None:
    """Raises `InputError` if the `config` of the model `name` describes another function than a plain ResNet."""
    if model_type := config.get("model_type"):
        raise InputError(f"{name} has the unsupported model_type {model_type}; use a ViT, a DINOv2, or timm's ResNet")
    architecture = config.get("architecture")
    if architecture and not _PLAIN_ARCHITECTURE.fullmatch(architecture):
        raise InputError(
            f"{name} is not a plain ResNet, ResNeXt or ViT: its config names the architecture {architecture}"
        )
    arguments = {"global_pool": config.get("global_pool") or "avg"} | config.get("model_args", {})
    for key, value in arguments.items():
        if key not in _IGNORED_MODEL_ARGUMENTS and (key, value) not in _DEFAULT_MODEL_ARGUMENTS.items():
            raise InputError(f"{name} is not a plain ResNet or ResNeXt: its config sets {key}={value}")


def infer_architecture(tensors: Tensors, name: str) -> Architecture:
    """Returns the architecture that the keys and shapes of `tensors` imply. `name` is for error messages."""

    def count_keys(pattern: str, start: int) -> int:
        return next(index for index in itertools.count() if pattern.format(start + index) not in tensors)

    stage_count = count_keys("layer{}.0.conv2.weight", 1)
    if not stage_count or np.shape(tensors.get("conv1.weight", ()))[1:] != (3, 7, 7):
        raise _make_unsupported_error(name, "it has no 7×7 conv1 followed by layer1")
    depths = tuple(count_keys(f"layer{stage + 1}.{{}}.conv1.weight", 0) for stage in range(stage_count))
    stem, (inner, group_width, *_) = len(tensors["conv1.weight"]), tensors["layer1.0.conv2.weight"].shape
    if (conv3 := tensors.get("layer1.0.conv3.weight")) is None:
        return Architecture(depths, stem, inner, large_stem=True)
    return Architecture(depths, stem, len(conv3), inner, inner // group_width, large_stem=True)


def load_backbone(model: ResNet, tensors: Tensors, name: str) -> None:
    """Copies `tensors` into every layer of `model` except the head. A missing or unused tensor raises `InputError`."""
    unused = {key: value for key, value in tensors.items() if not key.startswith("fc.") and "num_batches" not in key}
    for key, variable in _iterate_variables(model):
        value = unused.pop(key, np.empty(0))
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
        if key == "conv1.weight" and variable.shape[2] == 1:
            value = value.sum(2, keepdims=True)  # equivalent to repeating a grayscale image over three channels
        if value.shape != variable.shape:
            raise _make_unsupported_error(name, f"{key} is missing or has an unexpected shape")
        variable.set_value(to_device_array(value))
    if unused:
        raise _make_unsupported_error(name, f"it has the unexpected tensor {min(unused)}")


def export_backbone(model: ResNet) -> Tensors:
    """Inverts `load_backbone`."""
    values = {key: np.asarray(variable.get_value()) for key, variable in _iterate_variables(model)}
    return {key: value.transpose(3, 2, 0, 1) if value.ndim == 4 else value for key, value in values.items()}


def list_stage_depths(model: ResNet) -> list[int]:
    """Returns the number of blocks in each stage. Every stage after the first starts with a strided block."""
    stages = itertools.accumulate(any(layer.conv.stride > 1 for layer in block.layers) for block in model.blocks)
    return np.bincount(list(stages)).tolist()


def _iterate_variables(model: ResNet) -> Iterator[tuple[str, nnx.Variable]]:
    for layer, conv_name, norm_name in _iterate_layers(model):
        yield f"{conv_name}.weight", layer.conv.kernel
        for key, name in {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "variance"}.items():
            yield f"{norm_name}.{key}", getattr(layer.norm, name)


def _iterate_layers(model: ResNet) -> Iterator[tuple[ConvNorm, str, str]]:
    yield model.stem, "conv1", "bn1"
    depths = list_stage_depths(model)
    names = (f"layer{stage}.{index}" for stage, depth in enumerate(depths, 1) for index in range(depth))
    for block, name in zip(model.blocks, names, strict=True):
        for number, layer in enumerate(block.layers, 1):
            yield layer, f"{name}.conv{number}", f"{name}.bn{number}"
        if block.projection is not None:
            yield block.projection, f"{name}.downsample.0", f"{name}.downsample.1"


def _make_unsupported_error(name: str, reason: str) -> InputError:
    return InputError(f"{name} is not a plain ResNet with timm's or torchvision's names: {reason}")
