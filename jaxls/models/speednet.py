"""The network of Jordan 2024, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU", in its later Muon version."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.random import Generator

from jaxls.kernels.gelu import select_gelu
from jaxls.models.layers import BatchNorm, Classifier, ComputeConfig, Conv, Head, to_device_array
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec

_WIDTHS = (64, 256, 256)
# Smaller feature maps are not pooled, so that the network also accepts small images.
_MIN_POOL_INPUT_SIZE = 4


class SpeedNet(Classifier):
    """A frozen whitening stem, three groups of two convolutions, a global max pool and a linear head.

    Args:
        sample: Normalized (N, H, W, C) training images, whose patch covariance initializes the stem.
        num_classes: The number of logits.
        width: The channel multiplier.
        compute: The execution settings.
        rng: The generator for the initial weights.
    """

    def __init__(
        self, sample: np.ndarray, num_classes: int, width: float, compute: ComputeConfig, rng: Generator
    ) -> None:
        self.whitening = nnx.Variable(to_device_array(_compute_whitening_kernel(sample)))
        channels = [self.whitening.shape[-1], *(max(1, round(width * base)) for base in _WIDTHS)]
        self.groups = nnx.List([_Group(*pair, compute, rng) for pair in itertools.pairwise(channels)])
        self.head = Head(rng.normal(size=(channels[-1], num_classes)) / channels[-1])
        self.compute = compute

    def compute_features(self, images: Array) -> Array:
        backend, dtype = self.compute.backend, self.compute.dtype
        # Spatial sizes of 32, 16, 8 and 4 fill the Winograd tiles, and cost no more than 31, 15, 7 and 3.
        images = jnp.pad(images.astype(dtype), ((0, 0), (0, 1), (0, 1), (0, 0)), "reflect")
        whitened = backend.convolve(backend.to_layout(images), self.whitening[...], 1, 0)
        feature_maps = select_gelu(dtype)(whitened.astype(jnp.float32)).astype(dtype)
        for group in self.groups:
            feature_maps = group(feature_maps)
        return backend.global_pool(feature_maps).astype(jnp.float32)


class _Group(nnx.Module):
    def __init__(self, in_channels: int, out_channels: int, compute: ComputeConfig, rng: Generator) -> None:
        self.conv1 = Conv(_init_identity_kernel(in_channels, out_channels, rng), compute)
        self.norm1 = BatchNorm(out_channels, compute, decay=0.6, use_scale=False)
        self.conv2 = Conv(_init_identity_kernel(out_channels, out_channels, rng), compute)
        self.norm2 = BatchNorm(out_channels, compute, decay=0.6, use_scale=False)
        self.compute = compute

    def __call__(self, feature_maps: Array) -> Array:
        size = min(feature_maps.shape[axis] for axis in self.compute.backend.spatial_axes)
        gelu = select_gelu(self.compute.dtype)
        feature_maps = self.norm1(self.conv1(feature_maps, pool=size >= _MIN_POOL_INPUT_SIZE), gelu)
        return self.norm2(self.conv2(feature_maps), gelu)


def _init_identity_kernel(in_channels: int, out_channels: int, rng: Generator) -> np.ndarray:
    """Returns a 3×3 kernel whose first `in_channels` filters are the identity; the rest are uniform in ±1/√fan-in."""
    bound = 1 / math.sqrt(9 * in_channels)
    kernel = rng.uniform(-bound, bound, (3, 3, in_channels, out_channels))
    kernel[..., :in_channels] = 0
    kernel[1, 1] += np.eye(in_channels, out_channels)
    return kernel


def _compute_whitening_kernel(images: np.ndarray) -> np.ndarray:
    """Returns the eigenvectors of the 2×2 patch covariance and their negatives, scaled to give unit variance."""
    channels = images.shape[-1]
    windows = np.lib.stride_tricks.sliding_window_view(images, (2, 2, channels), axis=(1, 2, 3))
    gram = np.zeros((4 * channels, 4 * channels))
    for chunk in np.array_split(windows, 100):  # so that each copy fits in the CPU cache
        patches = chunk.reshape(-1, 4 * channels)
        gram += patches.T @ patches
    eigenvalues, eigenvectors = np.linalg.eigh(gram / math.prod(windows.shape[:3]))
    filters = eigenvectors / np.sqrt(eigenvalues + 5e-4)
    return np.hstack([filters, -filters]).reshape(2, 2, channels, -1)


def _create_spec(request: ModelRequest) -> ModelSpec:
    def build_model(sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        return SpeedNet(sample, num_classes, request.width, compute, np.random.default_rng(seed))

    return ModelSpec(FAMILY, build_model)


FAMILY = ModelFamily(lambda name: name == "speednet", _create_spec, names=("speednet",))
