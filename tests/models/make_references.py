"""Writes references.json, PyTorch's outputs for the model tests. It needs the `peers` extra.

usage: PYTHONPATH=tests python -m tests.models.make_references
"""

import json
import tempfile
from pathlib import Path

import timm
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tiny import make_resnet_tensors
from torch.nn import functional

from benchmarks.torch_models import MODELS
from tests.models import references
from tests.models.test_pretrained import reference_logits


def to_torch_images(images):
    return torch.tensor(images).permute(0, 3, 1, 2)


def compute_peer_outputs(name):
    peer, (_, kernels) = MODELS[name](10, 32), references.build_peer_model(name)
    layers = [layer for layer in peer.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)]
    for layer, kernel in zip(layers, kernels, strict=True):
        layer.weight.copy_(torch.tensor(kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T))
    layers[-1].bias.zero_()
    return {
        f"{name} logits": peer(to_torch_images(references.IMAGES)),
        f"{name} parameter count": sum(parameter.numel() for parameter in peer.parameters() if parameter.requires_grad),
    }


def compute_resnet_logits(block_type):
    def conv_norm(maps, kernel, stride, *statistics):
        maps = functional.conv2d(maps, kernel, None, stride, kernel.shape[2] // 2, 1, maps.shape[1] // kernel.shape[1])
        return functional.batch_norm(maps, *statistics)

    tensors = {name: torch.tensor(value) for name, value in make_resnet_tensors(block_type).items()}
    return reference_logits(tensors, to_torch_images(references.IMAGES), conv_norm, torch.nn.MaxPool2d(3, 2, 1))


def compute_transformer_outputs(name, directory):
    config, images = references.TRANSFORMER_CONFIGS[name], to_torch_images(references.TRANSFORMER_IMAGES)
    if "architecture" in config:
        model = timm.create_model(config["architecture"], num_classes=3, dynamic_img_size=True, **config["model_args"])
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        model.load_state_dict({key: torch.tensor(value) for key, value in references.make_tensors(shapes).items()})
        features = model.eval().forward_features(images)
    else:  # its files have other keys than its modules
        model_class, path = transformers.AutoModelForImageClassification, Path(directory, "model.safetensors")
        model_class.from_config(transformers.AutoConfig.for_model(**config, num_labels=3)).save_pretrained(directory)
        shapes = {key: list(value.shape) for key, value in load_file(path).items()}
        save_file(references.make_tensors(shapes), path, {"format": "pt"})
        options = {"interpolate_pos_encoding": True} if name == "vit" else {}
        features = model_class.from_pretrained(directory).base_model(images, **options).last_hidden_state
    return {f"{name} shapes": shapes, f"{name} features": features[:, 0]}


def format_value(value):
    return json.dumps(value.double().numpy().round(6).tolist() if torch.is_tensor(value) else value)


@torch.no_grad()
def main():
    outputs = {f"{block_type} logits": compute_resnet_logits(block_type) for block_type in references.BLOCK_TYPES}
    for name in references.PEER_NAMES:
        outputs |= compute_peer_outputs(name)
    for name in references.TRANSFORMER_CONFIGS:
        with tempfile.TemporaryDirectory() as directory:
            outputs |= compute_transformer_outputs(name, directory)
    lines = (f'"{name}": {format_value(value)}' for name, value in outputs.items())
    references.PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
