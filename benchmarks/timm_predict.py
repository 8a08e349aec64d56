"""Classifies photos with timm's ResNet-18, as the peer of `jaxls.predict`. It imports no JAX.

usage: python -m benchmarks.timm_predict WEIGHTS PHOTO...
"""

import sys

import timm
import torch
from PIL import Image

_BATCH_SIZE = 8  # on a CPU, larger batches are slower


@torch.inference_mode()
def main(weights_path: str, *photo_paths: str) -> None:
    """Prints the three most probable classes of each photo."""
    model = timm.create_model("resnet18", checkpoint_path=weights_path).eval().to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for start in range(0, len(photo_paths), _BATCH_SIZE):
        paths = photo_paths[start : start + _BATCH_SIZE]
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
        top = model(images.contiguous(memory_format=torch.channels_last)).softmax(1).topk(3)
        for row in zip(paths, top.indices.tolist(), top.values.tolist(), strict=True):
            print(*row)


if __name__ == "__main__":
    main(*sys.argv[1:])
