"""A dataset and networks that compile and train in a second, for the tests of whole runs."""

import functools
import json
from pathlib import Path

import numpy as np
from flax import nnx

BATCH_NORM_KEYS = ("running_mean", "running_var", "weight", "bias")


class Net(nnx.Module):
    """With batch norm and dropout, which a restart or another device count could disturb."""

    def __init__(self, num_classes, rngs, channels=3):
        self.hidden = nnx.Linear(6 * 6 * channels, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(16, num_classes, rngs=rngs)

    def __call__(self, images):
        return self.head(self.dropout(nnx.gelu(self.norm(self.hidden(images.reshape(len(images), -1))))))


GrayNet = functools.partial(Net, channels=1)


def make_resnet_tensors(kind="basic"):
    """A ResNet of two stages, with one block and two, under timm's names."""
    random, tensors = np.random.default_rng(0), {}

    def add(conv, norm, outputs, inputs, size):
        tensors[f"{conv}.weight"] = random.normal(size=(outputs, inputs, size, size)) / (size * inputs**0.5)
        for name, low in zip(BATCH_NORM_KEYS, (-0.5, 0.5, 0.5, -0.5), strict=True):
            tensors[f"{norm}.{name}"] = random.uniform(low, low + 1, outputs)

    add("conv1", "bn1", 8, 3, 7)
    inputs = 8
    for block, width in (("layer1.0", 8), ("layer2.0", 16), ("layer2.1", 16)):
        shapes = [(width, inputs, 3), (width, width, 3)]
        if kind != "basic":
            shapes = [(width, inputs, 1), (width, width // (2 if kind == "grouped" else 1), 3), (4 * width, width, 1)]
        for number, shape in enumerate(shapes, 1):
            add(f"{block}.conv{number}", f"{block}.bn{number}", *shape)
        if (outputs := shapes[-1][0]) != inputs:
            add(f"{block}.downsample.0", f"{block}.downsample.1", outputs, inputs, 1)
        inputs = outputs
    tensors |= {"fc.weight": random.normal(size=(5, inputs)), "fc.bias": random.normal(size=5)}
    return {key: value.astype(np.float32) for key, value in tensors.items()} | {"bn1.num_batches_tracked": np.array(7)}


def make_images_and_labels(count, seed=0, side=6):
    """The class is the brightest channel, under enough noise for some errors."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(120, 40, (count, side, side, 3))
    return (noise + 16 * np.eye(3)[labels][:, None, None]).clip(0, 255).astype(np.uint8), labels


def make_vectors(count, seed=0):
    """Returns x_train and y_train of three overlapping classes in eight dimensions."""
    labels = np.arange(count) % 3
    vectors = np.random.default_rng(seed).normal(size=(count, 8)) + 2 * np.eye(8)[labels]
    return {"x_train": vectors.astype(np.float32), "y_train": labels}


def write_dataset_and_get_flags(directory):
    """Eight steps to an epoch."""
    path = Path(directory, "tiny.npz")
    (x_train, y_train), (x_test, y_test) = make_images_and_labels(200), make_images_and_labels(101, seed=1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return [f"--dataset={path}", "--model=tiny:Net", "--smoothing=ols", "--batch_size=24", "--epochs=3"]


def read_run(directory):
    lines = Path(directory, "metrics.jsonl").read_text().splitlines()
    return json.loads(Path(directory, "result.json").read_text()), [json.loads(line) for line in lines]


def snapshot_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
