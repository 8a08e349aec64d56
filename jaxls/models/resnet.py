"""ResNets (He 2016, Deep Residual Learning for Image Recognition) and ResNeXts (Xie 2017), from one definition."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.random import Generator

from jaxls.kernels.affine import Activation
from jaxls.models.layers import BatchNorm, Classifier, ComputeConfig, Conv, Head, to_device_array
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec

_MAX_SMALL_STEM_IMAGE_SIZE = 64
_LARGE_IMAGE_BATCH_SIZE = 16  # a CPU evaluates such images 8 at a time, and typically trains on 32

type KernelInitializer = Callable[[tuple[int, int, int, int], Generator], np.ndarray]  # takes an HWIO shape


def sample_he_normal(shape: tuple[int, int, int, int], rng: Generator) -> np.ndarray:
    """Returns a kernel of variance 2 / fan-out, as in torchvision's ResNets."""
    return rng.standard_normal(shape, "float32") * math.sqrt(2 / (shape[0] * shape[1] * shape[3]))


def sample_torch_uniform(shape: tuple[int, int, int, int], rng: Generator) -> np.ndarray:
    """Returns a kernel that is uniform within ±1 / √fan-in, the default of `torch.nn.Conv2d`."""
    return rng.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[:3]))


class Architecture(NamedTuple):
    """The layer counts and widths of a ResNet. Field names are stored keys."""

    depths: tuple[int, ...]  # blocks per stage; each stage after the first halves H and W and doubles the channels
    stem: int  # the stem's output channels
    outer: int  # the output channels of the first stage's blocks
    inner: int | None = None  # their bottleneck channels, or `None` for basic blocks
    groups: int = 1  # the groups of a bottleneck's 3×3 convolution
    large_stem: bool = False  # a 7×7 convolution at stride 2 and a max pool, instead of a 3×3 convolution

    def scale_width(self, width: float) -> Architecture:
        """Returns the architecture with its channel counts multiplied by `width`."""

        def scale_channels(channels: int, divisor: int = 1) -> int:
            return divisor * max(1, round(width * channels / divisor))

        inner = self.inner and scale_channels(self.inner, self.groups)
        return self._replace(stem=scale_channels(self.stem), outer=scale_channels(self.outer), inner=inner)


class Variant(NamedTuple):
    """The options of a named model beside its `Architecture`."""

    small_stem_size: int = 3  # the kernel size of the stem, unless `large_stem` is set
    kernel_init: KernelInitializer = sample_he_normal
    random_head_bias: bool = False  # whether it is initialized like the head's kernel, as in `torch.nn.Linear`


_DEFAULT_VARIANT = Variant()

RESNETS = {
    "resnet18": Architecture((2, 2, 2, 2), 64, 64),
    "resnet34": Architecture((3, 4, 6, 3), 64, 64),
    "resnet50": Architecture((3, 4, 6, 3), 64, 256, 64),
    "resnet101": Architecture((3, 4, 23, 3), 64, 256, 64),
    "resnet20": Architecture((3, 3, 3), 16, 16),
    "resnet56": Architecture((9, 9, 9), 16, 16),
    "resnext29": Architecture((3, 3, 3), 64, 256, 128, groups=2),
    "resnet56_bottleneck": Architecture((6, 6, 6), 16, 64, 16),
    "resnext29_2x64d": Architecture((3, 3, 3), 64, 256, 128, groups=2),
}
# As in the code of Zhang 2021, Delving Deep into Label Smoothing.
_VARIANTS = {
    "resnet56_bottleneck": Variant(random_head_bias=True),
    "resnext29_2x64d": Variant(1, sample_torch_uniform, random_head_bias=True),
}


class ResNet(Classifier):
    """A stem, stages of residual blocks, global average pooling and a linear head.

    Args:
        architecture: The layer counts and widths.
        channels: The number of image channels.
        num_classes: The number of logits.
        compute: The execution settings.
        rng: The generator for the initial weights.
        variant: The stem's size and the initialization.
    """

    def __init__(
        self,
        architecture: Architecture,
        channels: int,
        num_classes: int,
        compute: ComputeConfig,
        rng: Generator,
        variant: Variant = _DEFAULT_VARIANT,
    ) -> None:
        if architecture.large_stem:
            compute = dataclasses.replace(compute, nominal_batch_size=_LARGE_IMAGE_BATCH_SIZE)
        size, stride = (7, 2) if architecture.large_stem else (variant.small_stem_size, 1)
        self.stem = ConvNorm(channels, architecture.stem, size, stride, 1, compute, rng, variant.kernel_init)
        self.blocks: nnx.List[Block] = nnx.List()
        channels = architecture.stem
        for stage, depth in enumerate(architecture.depths):
            outer, inner = architecture.outer << stage, architecture.inner and architecture.inner << stage
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(
                    Block(channels, outer, inner, stride, architecture.groups, compute, rng, variant.kernel_init)
                )
                channels = outer
        self.head = Head(rng.uniform(-1, 1, (channels, num_classes)) / math.sqrt(channels))
        if variant.random_head_bias:
            self.head.bias.set_value(to_device_array(rng.uniform(-1, 1, num_classes) / math.sqrt(channels)))
        self.large_stem = architecture.large_stem
        self.compute = compute

    def compute_features(self, images: Array) -> Array:
        backend = self.compute.backend
        feature_maps = self.stem(backend.to_layout(images.astype(self.compute.dtype)))
        if self.large_stem:
            feature_maps = backend.overlapping_pool(feature_maps)
        for block in self.blocks:
            feature_maps = block(feature_maps)
        return feature_maps.mean(backend.spatial_axes, dtype=jnp.float32)


class Block(nnx.Module):
    """A residual block: a bottleneck with `inner_channels`, or a basic block if that is `None`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        inner_channels: int | None,
        stride: int,
        groups: int,
        compute: ComputeConfig,
        rng: Generator,
        kernel_init: KernelInitializer = sample_he_normal,
    ) -> None:
        hidden_channels = (inner_channels, inner_channels) if inner_channels else (out_channels,)
        # Each layer's kernel size, stride and group count.
        configs = [(1, 1, 1), (3, stride, groups), (1, 1, 1)] if inner_channels else [(3, stride, 1), (3, 1, 1)]
        layers = zip(itertools.pairwise((in_channels, *hidden_channels, out_channels)), configs, strict=True)
        self.layers = nnx.List([ConvNorm(*channels, *config, compute, rng, kernel_init) for channels, config in layers])
        changes_shape = stride > 1 or in_channels != out_channels
        self.projection = (
            ConvNorm(in_channels, out_channels, 1, stride, 1, compute, rng, kernel_init) if changes_shape else None
        )

    def __call__(self, feature_maps: Array) -> Array:
        shortcut = feature_maps if self.projection is None else self.projection(feature_maps, nnx.identity)
        *hidden_layers, last_layer = self.layers
        for layer in hidden_layers:
            feature_maps = layer(feature_maps)
        return last_layer(feature_maps, shortcut=shortcut)


class ConvNorm(nnx.Module):
    """A `size` × `size` convolution, followed by batch norm and an activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        stride: int,
        groups: int,
        compute: ComputeConfig,
        rng: Generator,
        kernel_init: KernelInitializer = sample_he_normal,
    ) -> None:
        self.conv = Conv(kernel_init((size, size, in_channels // groups, out_channels), rng), compute, stride)
        self.norm = BatchNorm(out_channels, compute)

    def __call__(
        self, feature_maps: Array, activation: Activation = jax.nn.relu, shortcut: Array | None = None
    ) -> Array:
        return self.norm(self.conv(feature_maps), activation, shortcut)


def _create_spec(request: ModelRequest) -> ModelSpec:
    def build_model(sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        large_stem = min(sample.shape[1:3]) > _MAX_SMALL_STEM_IMAGE_SIZE
        architecture = RESNETS[request.name].scale_width(request.width)._replace(large_stem=large_stem)
        variant = _VARIANTS.get(request.name, _DEFAULT_VARIANT)
        return ResNet(architecture, sample.shape[-1], num_classes, compute, np.random.default_rng(seed), variant)

    return ModelSpec(FAMILY, build_model)


FAMILY = ModelFamily(lambda name: name in RESNETS, _create_spec, names=tuple(RESNETS))
