"""Serializes a model as a checkpoint for timm, Transformers or plain PyTorch, with the temperature in its head."""

import json
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from PIL import Image

from jaxls.data.preprocessing import Bins
from jaxls.errors import InputError
from jaxls.inference.stored_model import StoredModel
from jaxls.models import hub, pretrained, resnet_weights, vit_weights
from jaxls.models.hub import Tensors
from jaxls.models.interpolation import resize_grid
from jaxls.models.layers import LinearProbe
from jaxls.models.mlp import Mlp
from jaxls.models.resnet import ResNet
from jaxls.models.vit import VisionTransformer

_TIMM_RESNET_SIZES = (64, 4)  # the stem's channels and the number of stages, which timm cannot change
_CLASSIFIER_CLASS_NAMES = {
    "vit": "ViTForImageClassification",
    "dinov2": "Dinov2ForImageClassification",
    "dinov2_with_registers": "Dinov2WithRegistersForImageClassification",
}

# The tensors, and the JSON files by name.
type _Checkpoint = tuple[Tensors, dict[str, dict[str, Any]]]


def serialize_model(stored: StoredModel) -> dict[str, bytes]:
    """Returns the files of a checkpoint directory by name, or raises `InputError` if no library defines the model."""
    model = stored.variables.merge(nnx.graphdef(stored.model))
    if isinstance(model, VisionTransformer):
        tensors, configs = _convert_transformer(model, stored)
    elif isinstance(model, LinearProbe | Mlp):
        tensors, configs = _convert_vector_model(model, stored)
    elif isinstance(model, ResNet) and _is_timm_resnet(model, stored):
        tensors, configs = _convert_resnet(model, stored)
    else:
        raise InputError(
            f"timm and Transformers do not define this run's --model={stored.description.settings['model']}; "
            "use --format=stablehlo"
        )
    configs[hub.CONFIG_NAME]["calibration_temperature"] = stored.temperature
    tensors = {key: np.ascontiguousarray(value, np.float32) for key, value in tensors.items()}
    contents = {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    return contents | {hub.WEIGHTS_NAME: safetensors.numpy.save(tensors, {"format": "pt"})}


def _is_timm_resnet(model: ResNet, stored: StoredModel) -> bool:
    sizes = (model.stem.conv.kernel.shape[-1], len(resnet_weights.list_stage_depths(model)))
    return stored.spec.family is pretrained.FAMILY or (model.large_stem and sizes == _TIMM_RESNET_SIZES)


def _convert_head(stored: StoredModel, name: str) -> Tensors:
    head = stored.variables.params["head"]
    return {f"{name}.weight": head["kernel"].T / stored.temperature, f"{name}.bias": head["bias"] / stored.temperature}


def _convert_vector_model(model: LinearProbe | Mlp, stored: StoredModel) -> _Checkpoint:
    """The names are those of `torch.nn.Sequential`."""
    params, (mean, std, bins) = stored.variables.params, stored.variables.normalization
    config: dict[str, Any] = {"label_names": stored.description.class_names, "mean": mean.tolist(), "std": std.tolist()}
    unclipped = np.full(len(mean), np.finfo(np.float32).max)
    bins = bins or Bins(np.arange(len(mean)), -unclipped, unclipped)
    config |= {name: values.tolist() for name, values in bins._asdict().items()}
    if stored.description.table_encoding is not None:
        config["table_schema"] = stored.description.table_encoding
    if isinstance(model, LinearProbe):
        return _convert_head(stored, "0"), {hub.CONFIG_NAME: {"architecture": "linear"} | config}
    tensors = {"0.weight": params["kernel"].T, "0.bias": params["bias"]} | _convert_head(stored, "2")
    return tensors, {hub.CONFIG_NAME: {"architecture": "mlp", "hidden_size": len(params["bias"])} | config}


def _convert_resnet(model: ResNet, stored: StoredModel) -> _Checkpoint:
    tensors = resnet_weights.export_backbone(model)
    depths = resnet_weights.list_stage_depths(model)
    first_layers = model.blocks[0].layers
    *_, in_channels, out_channels = first_layers[1].conv.kernel.shape
    name, channels = "resnet18", out_channels
    arguments: dict[str, Any] = {}
    if len(first_layers) == 3:
        name, channels = "resnet50", first_layers[2].conv.kernel.shape[-1] // 4
        arguments = {"cardinality": out_channels // in_channels, "base_width": 64 * in_channels // channels}
    arguments |= {"layers": depths, "channels": [channels << stage for stage in range(len(depths))]}
    config = _make_timm_config(stored, name, arguments, first_conv="conv1", classifier="fc")
    return tensors | _convert_head(stored, "fc"), {hub.CONFIG_NAME: config}


def _convert_transformer(model: VisionTransformer, stored: StoredModel) -> _Checkpoint:
    architecture, size = model.architecture, stored.description.input_shape[:2]
    leaves = jax.tree.leaves_with_path(stored.variables.params)
    weights = {jax.tree_util.keystr(path, simple=True, separator="."): value for path, value in leaves}
    is_dinov2 = architecture.source.startswith("dinov2")
    if not is_dinov2:  # only those models resize their position embeddings by default
        grid_shape = (side // architecture.patch_size for side in size)
        positions = resize_grid(weights["embedding.positions"], *grid_shape, antialias=architecture.antialias)
        weights["embedding.positions"] = np.asarray(positions)
    tensors = vit_weights.export_weights(architecture, weights)
    if not (prefix := vit_weights.TRANSFORMERS_PREFIXES.get(architecture.source)):
        arguments = vit_weights.make_timm_arguments(architecture) | {"img_size": size}
        config = _make_timm_config(
            stored, architecture.source, arguments, first_conv="patch_embed.proj", classifier="head"
        )
        return tensors | _convert_head(stored, "head"), {hub.CONFIG_NAME: config}
    head, class_names = _convert_head(stored, "classifier"), stored.description.class_names
    if is_dinov2:  # its head also takes the mean of the patch tokens
        head["classifier.weight"] = np.pad(head["classifier.weight"], ((0, 0), (0, architecture.hidden_size)))
        tensors["embeddings.mask_token"] = np.zeros((1, architecture.hidden_size))
        size = [architecture.grid_size * architecture.patch_size] * 2
    config = vit_weights.make_transformers_config(architecture) | {
        "architectures": [_CLASSIFIER_CLASS_NAMES[architecture.source]],
        "image_size": size[0] if size[0] == size[1] else size,
        "id2label": dict(enumerate(class_names)),
        "label2id": {name: index for index, name in enumerate(class_names)},
    }
    configs = {hub.CONFIG_NAME: config, hub.PREPROCESSOR_CONFIG_NAME: _make_preprocessor_config(stored)}
    return {prefix + key: value for key, value in tensors.items()} | head, configs


def _compute_pixel_statistics(stored: StoredModel) -> hub.PixelStatistics:
    return hub.PixelStatistics(*(tuple((values / 255).tolist()) for values in stored.variables.normalization[:2]))


def _is_stretched(stored: StoredModel) -> bool:
    return stored.description.settings.get("crop") == "stretch"


def _make_timm_config(stored: StoredModel, name: str, arguments: dict[str, Any], **layer_names: str) -> dict[str, Any]:
    description = stored.description
    height, width, channels = description.input_shape
    return {
        "architecture": name,
        "num_classes": len(description.class_names),
        "label_names": description.class_names,
        "model_args": arguments | {"in_chans": channels},
        "pretrained_cfg": {
            "input_size": [channels, height, width],
            "interpolation": "bicubic",
            "crop_pct": height / description.stored_shape[0],
            "crop_mode": "squash" if _is_stretched(stored) else "center",
            **_compute_pixel_statistics(stored)._asdict(),
            **layer_names,
        },
    }


def _make_preprocessor_config(stored: StoredModel) -> dict[str, Any]:
    (height, width, _), (stored_height, stored_width, _) = (
        stored.description.input_shape,
        stored.description.stored_shape,
    )
    mean, std = _compute_pixel_statistics(stored)
    is_cropped = stored_height == stored_width and not _is_stretched(stored)
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": stored_height} if is_cropped else {"height": stored_height, "width": stored_width},
        "crop_size": {"height": height, "width": width},
        "resample": Image.Resampling.BICUBIC.value,
        "image_mean": mean,
        "image_std": std,
    }
