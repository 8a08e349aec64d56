"""The layers that the models share."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxls.kernels.affine import Activation
from jaxls.kernels.backend import ConvBackend


@dataclass(frozen=True)
class ComputeConfig:
    """The execution settings of a model, which do not affect the structure of its parameters.

    Attributes:
        backend: The feature map layout and its kernels.
        dtype: The dtype of the activations. Parameters and statistics stay in float32.
        norm_group_size: The number of consecutive examples per batch norm group; `None` means the global batch.
        axis_name: The mapped axis over which the batch is sharded, if any.
        nominal_batch_size: The batch size that convolution algorithms are chosen for.
    """

    backend: ConvBackend
    dtype: DTypeLike = jnp.float32
    norm_group_size: int | None = None
    axis_name: str | None = None
    nominal_batch_size: int = 128


def to_device_array(values: np.ndarray) -> Array:
    """Returns `values` as a float32 device array. Initializers use NumPy, because JAX would compile for each shape."""
    return jax.device_put(values.astype(np.float32))


class Offset(nnx.Param):
    """The bias of a batch norm without a learned scale. The Muon optimizer gives it a much higher learning rate."""


class Head(nnx.Module):
    """The linear layer from (N, D) features to (N, K) logits, initialized with a (D, K) `kernel` and a zero bias."""

    def __init__(self, kernel: np.ndarray) -> None:
        self.kernel = nnx.Param(to_device_array(kernel))
        self.bias = nnx.Param(to_device_array(np.zeros(kernel.shape[1])))

    def __call__(self, features: Array) -> Array:
        return features @ self.kernel[...] + self.bias[...][None]


class ModelOutputs(NamedTuple):
    logits: Array  # (N, K) float32
    features: Array  # (N, D) float32, the input of the head


class Classifier(nnx.Module):
    """The base class of all models. Inputs are normalized (N, H, W, C) `images` and, in training, (N,) PRNG `keys`."""

    head: Head

    def compute_features(self, images: Array) -> Array:
        """Returns the (N, D) float32 input of `head`."""
        raise NotImplementedError

    def compute_outputs(self, images: Array, keys: Array | None = None) -> ModelOutputs:
        """Returns the logits and the features."""
        features = self.compute_features(images)
        return ModelOutputs(self.head(features), features)

    def __call__(self, images: Array, keys: Array | None = None) -> Array:
        """Returns the (N, K) float32 logits."""
        return self.compute_outputs(images, keys).logits

    def list_legacy_names(self) -> dict[str, str]:
        """Maps the variable names of storage format 1 to the current names, where they differ."""
        return {}


def get_eval_graph(model: Classifier) -> nnx.GraphDef[Classifier]:
    """Returns the graph of `model` in evaluation mode, where batch norm reads but does not update its statistics."""
    model = nnx.clone(model)
    model.set_attributes(use_running_average=True, raise_if_not_found=False)
    return nnx.graphdef(model)


class LinearProbe(Classifier):
    """A classifier that consists only of a head, for precomputed (N, D) features."""

    def __init__(self, head: Head) -> None:
        self.head = head

    def compute_features(self, images: Array) -> Array:
        return images

    def __call__(self, images: Array, keys: Array | None = None) -> Array:
        # The barrier stores the logits' gradient transposed, from which a CPU computes the kernel's much faster.
        return jax.lax.optimization_barrier(self.head(images).T).T


class Conv(nnx.Module):
    """A convolution without bias, initialized with an HWIO `kernel` and padded to preserve H and W at stride 1."""

    def __init__(self, kernel: np.ndarray, compute: ComputeConfig, stride: int = 1) -> None:
        self.kernel = nnx.Param(to_device_array(kernel))
        self.compute = compute
        self.stride = stride

    def __call__(self, feature_maps: Array, pool: bool = False) -> Array:
        """Convolves `feature_maps` in the backend's layout. `pool` appends a 2×2 max pool."""
        kernel = self.kernel[...]
        convolve, nominal_batch_size = self.compute.backend.convolve, self.compute.nominal_batch_size
        return convolve(feature_maps, kernel, self.stride, len(kernel) // 2, pool, nominal_batch_size)


class BatchNorm(nnx.Module):
    """Batch norm over groups of `compute.norm_group_size` examples, so results do not depend on the device count.

    Args:
        channels: The number of channels, C.
        compute: The backend, group size and mapped axis.
        decay: The decay of the running mean and variance per call.
        use_scale: Whether to learn a scale. Without one, the bias is an `Offset`.
    """

    def __init__(self, channels: int, compute: ComputeConfig, *, decay: float = 0.9, use_scale: bool = True) -> None:
        self.scale = nnx.Param(to_device_array(np.ones(channels))) if use_scale else None
        self.bias = (nnx.Param if use_scale else Offset)(to_device_array(np.zeros(channels)))
        self.mean = nnx.BatchStat(to_device_array(np.zeros(channels)))
        self.variance = nnx.BatchStat(to_device_array(np.ones(channels)))
        self.compute = compute
        self.decay = decay
        self.use_running_average = False

    def __call__(
        self, feature_maps: Array, activation: Activation = nnx.identity, shortcut: Array | None = None
    ) -> Array:
        """Returns `activation(normalized + shortcut)`, fused into one pass. Arrays are in the backend's layout."""
        backend = self.compute.backend
        if self.use_running_average:
            mean, variance = self.mean[...][None], self.variance[...][None]
        else:
            mean, mean_square = self._compute_moments(feature_maps)
            variance = jnp.maximum(mean_square - mean**2, 0)
            self.mean[...] = self.decay * self.mean[...] + (1 - self.decay) * mean.mean(0)
            self.variance[...] = self.decay * self.variance[...] + (1 - self.decay) * variance.mean(0)
        scale = lax.rsqrt(variance + 1e-5)
        if self.scale is not None:
            scale *= self.scale[...][None]
        return backend.activate(feature_maps, scale, self.bias[...][None] - mean * scale, shortcut, activation)

    def _compute_moments(self, feature_maps: Array) -> tuple[Array, ...]:
        """Returns the mean and mean square of each group, or of each example's group if groups span devices."""
        backend, axis_name = self.compute.backend, self.compute.axis_name
        local_size = feature_maps.shape[backend.batch_axis]
        global_size = local_size * (1 if axis_name is None else lax.axis_size(axis_name))
        group_size = self.compute.norm_group_size or global_size
        if local_size % group_size == 0:
            return backend.compute_moments(feature_maps, local_size // group_size)
        if axis_name is None or global_size % group_size:
            raise ValueError(f"the batch size {global_size} is not divisible by norm_group_size={group_size}")
        group_indices = (lax.axis_index(axis_name) * local_size + jnp.arange(local_size)) // group_size
        membership = jax.nn.one_hot(group_indices, global_size // group_size)
        moments = jnp.stack(backend.compute_moments(feature_maps, local_size))
        sums = lax.psum(jnp.einsum("ng,mnc->mgc", membership, moments, precision="highest"), axis_name)
        return tuple(jnp.einsum("ng,mgc->mnc", membership, sums / group_size, precision="highest"))
