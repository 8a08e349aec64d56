"""Converts a vision transformer's weights from and to the tensor names of timm and Transformers."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxls.errors import InputError
from jaxls.models.hub import Tensors
from jaxls.models.vit import VitArchitecture

# The prefix of the backbone's tensors in a classifier, for each supported `model_type` of Transformers.
TRANSFORMERS_PREFIXES = {"vit": "vit.", "dinov2": "dinov2.", "dinov2_with_registers": "dinov2_with_registers."}
# Others have the same tensors, but another activation, pooling or order of layers.
_TIMM_ARCHITECTURE = re.compile(r"(vit|deit3?)_[a-z]+_patch\d+_((plus_|36x1_)?\d+|(reg4_)?dinov2)")
# timm's constructor arguments that do not affect the features, or that are inferred from the tensor shapes.
_IGNORED_TIMM_ARGUMENTS = {
    *("num_classes", "img_size", "dynamic_img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio"),
    *("init_values", "reg_tokens", "no_embed_class", "drop_rate", "drop_path_rate", "in_chans"),
}
# timm's config omits the head count. Heads have 64 channels, except at these hidden sizes.
_TIMM_HEAD_COUNTS = {1280: 16, 1408: 16, 1664: 16}
_UNUSED_TENSOR = re.compile(r"(head|classifier|pooler\.dense)\.(weight|bias)|(embeddings\.)?mask_token")
_TOKEN_PATHS = ("embedding.positions", "embedding.prefix_tokens")

# The source's name of each layer or tensor. Layers whose outputs are concatenated are separated by spaces.
_TIMM_KEYS = {
    "patch": "patch_embed.proj",
    "positions": "pos_embed",
    "class_token": "cls_token",
    "registers": "reg_token",
    "norm": "norm",
    "block": "blocks.",
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "projection": "attn.proj",
    "attention_layer_scale": "ls1.gamma",
    "mlp_norm": "norm2",
    "expansion": "mlp.fc1",
    "reduction": "mlp.fc2",
    "mlp_layer_scale": "ls2.gamma",
}
_DINOV2_KEYS = _TIMM_KEYS | {
    "patch": "embeddings.patch_embeddings.projection",
    "positions": "embeddings.position_embeddings",
    "class_token": "embeddings.cls_token",
    "registers": "embeddings.register_tokens",
    "norm": "layernorm",
    "block": "encoder.layer.",
    "qkv": "attention.attention.query attention.attention.key attention.attention.value",
    "projection": "attention.output.dense",
    "attention_layer_scale": "layer_scale1.lambda1",
    "mlp_layer_scale": "layer_scale2.lambda1",
}
_GATED_DINOV2_KEYS = _DINOV2_KEYS | {"expansion": "mlp.weights_in", "reduction": "mlp.weights_out"}
_VIT_KEYS = _DINOV2_KEYS | {
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
    "expansion": "intermediate.dense",
    "reduction": "output.dense",
}


def is_transformer(config: Mapping[str, Any]) -> bool:
    """Returns whether `config` names a vision transformer, which may still be an unsupported variant."""
    is_timm_transformer = (config.get("architecture") or "").startswith(("vit_", "deit"))
    return is_timm_transformer or config.get("model_type") in TRANSFORMERS_PREFIXES


def has_class_token(tensors: Tensors) -> bool:
    """Returns whether `tensors` are those of a vision transformer."""
    return any(key.endswith("cls_token") for key in tensors)


def import_weights(config: Mapping[str, Any], tensors: Tensors, name: str) -> tuple[VitArchitecture, Tensors]:
    """Returns the architecture of a checkpoint, and its backbone's weights by path. `name` is for error messages."""
    try:
        source = _get_source(config)
        unused = {key.removeprefix(TRANSFORMERS_PREFIXES.get(source, "")): value for key, value in tensors.items()}
        architecture = _infer_architecture(source, config, unused)
        weights = _import_tokens(architecture, unused)
        for path, keys in _list_keys(architecture).items():
            value = np.concatenate([unused.pop(key) for key in keys])
            weights[path] = value.transpose(2, 3, 1, 0).reshape(-1, len(value)) if value.ndim == 4 else value.T
        for path, shape in architecture.list_shapes().items():
            if weights[path].shape != shape:
                raise ValueError(f"its {path} has shape {weights[path].shape}, not {shape}")
        if unexpected_keys := [key for key in unused if not _UNUSED_TENSOR.fullmatch(key)]:
            raise ValueError(f"it has the unexpected tensor {min(unexpected_keys)}")
    except KeyError as error:
        raise InputError(f"{name} is not a supported vision transformer: {error.args[0]} is missing") from error
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{name} is not a supported vision transformer: {error}") from error
    return architecture, weights


def export_weights(architecture: VitArchitecture, weights: Tensors) -> Tensors:
    """Inverts `import_weights`, without a key prefix. The class token keeps its position embedding added to it."""
    keys, positions, prefix_tokens = _get_keys(architecture.source), *(weights[path] for path in _TOKEN_PATHS)
    if architecture.has_class_position:
        positions = np.concatenate([np.zeros_like(positions[:1]), positions])
    tensors = {keys["positions"]: positions[None], keys["class_token"]: prefix_tokens[None, :1]}
    if architecture.register_count:
        tensors[keys["registers"]] = prefix_tokens[None, 1:]
    for path, path_keys in _list_keys(architecture).items():
        value = weights[path].T
        if path == "embedding.patch_kernel":
            value = value.reshape(len(value), architecture.patch_size, architecture.patch_size, 3).transpose(0, 3, 1, 2)
        tensors |= zip(path_keys, np.split(value, len(path_keys)), strict=True)
    return tensors


def make_timm_arguments(architecture: VitArchitecture) -> dict[str, Any]:
    """Returns the `model_args` with which timm builds `architecture`."""
    expanded_size = architecture.mlp_size * (1 + architecture.has_gated_mlp)
    return {
        "patch_size": architecture.patch_size,
        "embed_dim": architecture.hidden_size,
        "depth": architecture.depth,
        "num_heads": architecture.head_count,
        # timm rounds the product down.
        "mlp_ratio": (expanded_size + 0.5 * bool(expanded_size % architecture.hidden_size)) / architecture.hidden_size,
        "reg_tokens": architecture.register_count,
        "no_embed_class": not architecture.has_class_position,
    } | ({"init_values": 1.0} if architecture.has_layer_scale else {})


def make_transformers_config(architecture: VitArchitecture) -> dict[str, Any]:
    """Returns the config with which Transformers builds `architecture`, except for the image size."""
    config = {
        "model_type": architecture.source,
        "patch_size": architecture.patch_size,
        "hidden_size": architecture.hidden_size,
        "num_hidden_layers": architecture.depth,
        "num_attention_heads": architecture.head_count,
        "layer_norm_eps": architecture.epsilon,
    }
    if architecture.source == "vit":
        return config | {"intermediate_size": architecture.mlp_size}
    # A gated MLP has two thirds of the size that `mlp_ratio` gives.
    mlp_ratio = round(architecture.mlp_size * (1.5 if architecture.has_gated_mlp else 1) / architecture.hidden_size)
    config |= {"mlp_ratio": mlp_ratio, "use_swiglu_ffn": architecture.has_gated_mlp}
    return config | ({} if architecture.source == "dinov2" else {"num_register_tokens": architecture.register_count})


def _get_source(config: Mapping[str, Any]) -> str:
    """Returns `VitArchitecture.source`, or raises `ValueError` if `config` describes another function."""
    if config.get("model_type") in TRANSFORMERS_PREFIXES:
        source, arguments = config["model_type"], {"hidden_act": config.get("hidden_act", "gelu")}
    elif source := config.get("architecture"):
        if not _TIMM_ARCHITECTURE.fullmatch(source):
            raise ValueError(f"its config names the architecture {source}")
        arguments = {"global_pool": config.get("global_pool") or "token"} | config.get("model_args", {})
    else:
        raise ValueError("it has no config.json that names its architecture")
    for key, value in arguments.items():
        if key not in _IGNORED_TIMM_ARGUMENTS and (key, value) not in (
            ("hidden_act", "gelu"),
            ("global_pool", "token"),
        ):
            raise ValueError(f"its config sets {key}={value}")
    return source


def _infer_architecture(source: str, config: Mapping[str, Any], tensors: Tensors) -> VitArchitecture:
    has_gated_mlp = bool(config.get("use_swiglu_ffn"))
    keys = _get_keys(source, has_gated_mlp)
    hidden_size, _, patch_size, _ = tensors[f"{keys['patch']}.weight"].shape
    expanded_size, mlp_size = (
        tensors[f"{keys['block']}0.{keys[layer]}.weight"].shape[axis]
        for axis, layer in enumerate(("expansion", "reduction"))
    )
    position_count = tensors[keys["positions"]].shape[1]
    if is_timm := source not in TRANSFORMERS_PREFIXES:
        head_count = config.get("model_args", {}).get(
            "num_heads", _TIMM_HEAD_COUNTS.get(hidden_size, hidden_size // 64)
        )
    else:
        head_count = config["num_attention_heads"]
    if hidden_size % head_count:
        raise ValueError(f"{head_count} attention heads do not divide its hidden size, {hidden_size}")
    return VitArchitecture(
        source=source,
        patch_size=patch_size,
        grid_size=math.isqrt(position_count),
        hidden_size=hidden_size,
        mlp_size=mlp_size,
        depth=next(
            index
            for index in itertools.count(1)
            if f"{keys['block']}{index}.{keys['projection']}.weight" not in tensors
        ),
        head_count=head_count,
        register_count=tensors[keys["registers"]].shape[1] if keys["registers"] in tensors else 0,
        epsilon=float(config.get("layer_norm_eps", 1e-12 if source == "vit" else 1e-6)),
        has_layer_scale=f"{keys['block']}0.{keys['mlp_layer_scale']}" in tensors,
        has_gated_mlp=has_gated_mlp or (is_timm and expanded_size == 2 * mlp_size),
        has_class_position=math.isqrt(position_count) ** 2 < position_count,
        antialias=source not in ("vit", "dinov2"),
    )


def _import_tokens(architecture: VitArchitecture, unused: Tensors) -> Tensors:
    """Returns the weights at `_TOKEN_PATHS`, and removes their tensors from `unused`."""
    keys = _get_keys(architecture.source)
    positions, class_token = (unused.pop(keys[name])[0].astype(np.float32) for name in ("positions", "class_token"))
    if architecture.has_class_position:
        positions, class_token = positions[1:], class_token + positions[:1]
    registers = unused.pop(keys["registers"])[0] if architecture.register_count else class_token[:0]
    return dict(zip(_TOKEN_PATHS, (positions, np.concatenate([class_token, registers])), strict=True))


def _list_keys(architecture: VitArchitecture) -> dict[str, list[str]]:
    """Returns, for each path outside `_TOKEN_PATHS`, the keys of the tensors whose concatenation it holds."""
    keys, keys_by_path = _get_keys(architecture.source, architecture.has_gated_mlp), {}
    for path in architecture.list_shapes().keys() - _TOKEN_PATHS:
        prefix, name = "", path.removeprefix("embedding.").replace("norm.", "norm_")
        if path.startswith("blocks."):
            _, index, name = path.split(".")
            prefix = f"{keys['block']}{index}."
        layer, _, parameter = name.rpartition("_")
        suffix = "" if name in keys else ".bias" if parameter == "bias" else ".weight"
        keys_by_path[path] = [prefix + key + suffix for key in keys[name if name in keys else layer].split()]
    return dict(sorted(keys_by_path.items()))


def _get_keys(source: str, has_gated_mlp: bool = False) -> dict[str, str]:
    if source not in TRANSFORMERS_PREFIXES:
        return _TIMM_KEYS
    return _VIT_KEYS if source == "vit" else _GATED_DINOV2_KEYS if has_gated_mlp else _DINOV2_KEYS
