"""The inputs of the comparisons with PyTorch, and its stored outputs, which make_references.py writes."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest

PATH = Path(__file__).with_suffix(".json")
# RandomState's stream, unlike Generator's, is stable across NumPy versions.
IMAGES = np.random.RandomState(0).normal(size=(2, 23, 20, 3)).astype(np.float32)
PEER_NAMES = ("speednet", "resnet20")
BLOCK_TYPES = ("basic", "bottleneck", "grouped")
# Patches of 4 pixels give a 6 × 2 grid, so the models' 3 × 3 position embeddings are resized both ways.
TRANSFORMER_IMAGES = np.random.RandomState(0).normal(size=(2, 24, 8, 3)).astype(np.float32)
_SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 12}
_TIMM_SIZES = {"embed_dim": 8, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 12}
TRANSFORMER_CONFIGS = {
    "vit": {"model_type": "vit", "intermediate_size": 12, **_SIZES},
    "dinov2": {"model_type": "dinov2", "mlp_ratio": 2, **_SIZES},
    "gated_registers": {"model_type": "dinov2_with_registers", "use_swiglu_ffn": True, **_SIZES},
    "timm_vit": {"architecture": "vit_tiny_patch16_224", "model_args": _TIMM_SIZES},
    "timm_gated_registers": {"architecture": "vit_giant_patch14_reg4_dinov2", "model_args": _TIMM_SIZES},
}


def read_reference(name):
    return json.loads(PATH.read_text())[name]


def make_tensors(shapes):
    return {
        key: np.random.RandomState(zlib.crc32(key.encode())).normal(0, 0.5, shape).astype(np.float32)
        for key, shape in shapes.items()
    }


def write_transformer(name, directory="checkpoint"):
    """Writes random tensors with the keys and shapes of the PyTorch classifier of 3 classes, and returns them."""
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "config.json").write_text(json.dumps(TRANSFORMER_CONFIGS[name]))
    save_file(tensors := make_tensors(read_reference(f"{name} shapes")), Path(directory, "model.safetensors"))
    return tensors


def build_peer_model(name):
    """Returns a built-in model with fixed random kernels, and those kernels in the order of the peer's layers."""
    model = create_model_spec(ModelRequest(name)).build(IMAGES, 10, ComputeConfig(XLA_BACKEND), 0)
    if name == "speednet":
        kernels = [model.whitening, *(conv.kernel for group in model.groups for conv in (group.conv1, group.conv2))]
    else:
        layers = [model.stem, *(layer for block in model.blocks for layer in (*block.layers, block.projection))]
        kernels = [layer.conv.kernel for layer in layers if layer is not None]
    random = np.random.RandomState(0)
    for kernel in (kernels := [*kernels, model.head.kernel]):
        kernel.set_value((random.normal(size=kernel.shape) / np.prod(kernel.shape[:-1]) ** 0.5).astype(np.float32))
    return model, [kernel.get_value() for kernel in kernels]
