"""Times the training of plain NNX networks through `--model=module:function`, against the same networks in PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from flax import nnx
from jax import Array

from benchmarks.harness import BenchmarkCase, BenchmarkResult, run_benchmark
from benchmarks.training import build_train_case, make_random_dataset
from jaxls.config import Config

_BATCH_SIZE = 128
_BASELINE = "PyTorch, channels last"


class Layer(NamedTuple):
    """A convolution, batch norm, an optional shortcut, ReLU and an optional 2×2 max pool."""

    channels: int
    size: int = 3
    stride: int = 1
    groups: int = 1
    has_norm: bool = True
    has_shortcut: bool = False
    has_pool: bool = False


NETWORKS = {
    "five_layers": [Layer(48), Layer(96, has_pool=True), Layer(96), Layer(192, has_pool=True), Layer(192)],
    "vgg": [Layer(size, has_pool=bool(index % 2)) for index, size in enumerate((32, 32, 64, 64, 128, 128))],
    "residual": [
        layer
        for size in (32, 64, 128)
        for layer in (Layer(size, stride=1 + (size > 32)), Layer(size, has_shortcut=True))
    ],
    "five_by_five": [Layer(size, 5, has_norm=False, has_pool=True) for size in (32, 64, 128)],
    "separable": [
        Layer(32),
        *(layer for size in (32, 64, 128) for layer in (Layer(size, 3, 1 + (size > 32), size), Layer(2 * size, 1))),
    ],
    # The kernels were not tuned to the networks below.
    "all_convolutional": [*(Layer(size, stride=stride) for size in (96, 192) for stride in (1, 2)), Layer(192, 1)],
    "resnet9": [
        *(Layer(64), Layer(128, has_pool=True), Layer(128, has_shortcut=True)),
        *(Layer(256, has_pool=True), Layer(512, has_pool=True), Layer(512, has_shortcut=True)),
    ],
    "bottleneck": [
        Layer(64),
        *(layer for size in (64, 128) for layer in (Layer(size, 1), Layer(size, stride=2), Layer(4 * size, 1))),
    ],
}


class FlaxNetwork(nnx.Module):
    """The layers of `NETWORKS[name]`, global average pooling and a linear head."""

    def __init__(self, name: str, num_classes: int, rngs: nnx.Rngs) -> None:
        self.name, self.convs, self.norms, channels = name, nnx.List(), nnx.List(), 3
        for layer in NETWORKS[name]:
            options = {"feature_group_count": layer.groups, "use_bias": not layer.has_norm, "rngs": rngs}
            self.convs.append(nnx.Conv(channels, layer.channels, (layer.size,) * 2, layer.stride, **options))
            self.norms.append(nnx.BatchNorm(layer.channels, rngs=rngs) if layer.has_norm else nnx.identity)
            channels = layer.channels
        self.head = nnx.Linear(channels, num_classes, rngs=rngs)

    def __call__(self, maps: Array) -> Array:
        for layer, conv, norm in zip(NETWORKS[self.name], self.convs, self.norms, strict=True):
            maps = nnx.relu(norm(conv(maps)) + maps if layer.has_shortcut else norm(conv(maps)))
            maps = nnx.max_pool(maps, (2, 2), (2, 2)) if layer.has_pool else maps
        return self.head(maps.mean((1, 2)))


class TorchNetwork(torch.nn.Module):
    """`FlaxNetwork` in PyTorch, for 10 classes."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.blocks, channels = name, torch.nn.ModuleList(), 3
        for layer in NETWORKS[name]:
            options = {"padding": layer.size // 2, "groups": layer.groups, "bias": not layer.has_norm}
            conv = torch.nn.Conv2d(channels, layer.channels, layer.size, layer.stride, **options)
            self.blocks.append(
                torch.nn.Sequential(conv, torch.nn.BatchNorm2d(layer.channels)) if layer.has_norm else conv
            )
            channels = layer.channels
        self.head = torch.nn.Linear(channels, 10)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        for layer, block in zip(NETWORKS[self.name], self.blocks, strict=True):
            maps = (block(maps) + maps if layer.has_shortcut else block(maps)).relu_()
            maps = torch.nn.functional.max_pool2d(maps, 2) if layer.has_pool else maps
        return self.head(maps.mean((2, 3)))


globals().update({name: functools.partial(FlaxNetwork, name=name) for name in NETWORKS})  # for --model


def _build_torch_case(case_name: str, name: str, memory_format: Any) -> BenchmarkCase:
    model = TorchNetwork(name).to(memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, nesterov=True)
    images, labels = torch.randn(_BATCH_SIZE, 3, 32, 32).to(memory_format=memory_format), torch.arange(_BATCH_SIZE) % 10

    def run_step() -> int:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
        return _BATCH_SIZE

    return BenchmarkCase(case_name, run_step)


def time_networks(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the training throughput of each network."""
    yield from map(_time_network, ["five_by_five"] if quick else NETWORKS)


def _time_network(name: str) -> BenchmarkResult:
    """Times a float32 train step on 32 × 32 images. Only jaxls's includes sampling and augmentation."""
    config = Config(model=f"{__name__}:{name}", smoothing="uniform", batch_size=_BATCH_SIZE, learning_rate=0.01)
    cases = [
        build_train_case("jaxls", config, make_random_dataset(config)),
        _build_torch_case(_BASELINE, name, torch.channels_last),
        _build_torch_case("PyTorch, channels first", name, torch.contiguous_format),
    ]
    return run_benchmark(f"training the module {name}, batch {_BATCH_SIZE}", cases, _BASELINE, round_count=5)
