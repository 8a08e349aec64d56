"""Models for (N, D) vectors: `linear`, and `mlp` with one hidden layer."""

import functools

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxls.models.layers import Classifier, ComputeConfig, Head, LinearProbe, to_device_array
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec

_HIDDEN_SIZE = 256
_NAMES = ("linear", "mlp")


class Mlp(Classifier):
    """A ReLU layer with the (D, H) `kernel`, and then `head`."""

    def __init__(self, kernel: np.ndarray, head: Head) -> None:
        self.kernel = nnx.Param(to_device_array(kernel))
        self.bias = nnx.Param(to_device_array(np.zeros(kernel.shape[1])))
        self.head = head

    def compute_features(self, images: Array) -> Array:
        return jax.nn.relu(images @ self.kernel[...] + self.bias[...][None])


def _build_model(
    request: ModelRequest, sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int
) -> Classifier:
    input_size = sample.shape[1]
    if request.name == "linear":
        return LinearProbe(Head(np.zeros((input_size, num_classes))))
    hidden_size = max(1, round(request.width * _HIDDEN_SIZE))
    kernel = np.random.default_rng(seed).normal(0, (2 / input_size) ** 0.5, (input_size, hidden_size))
    return Mlp(kernel, Head(np.zeros((hidden_size, num_classes))))


FAMILY: ModelFamily = ModelFamily(
    _NAMES.__contains__,
    lambda request: ModelSpec(FAMILY, functools.partial(_build_model, request)),
    _NAMES,
    input_kinds=("vector",),
    is_resizable=False,
    uses_backend=False,
)
