"""Converts stored examples to model inputs: augmentation, test-time views and normalization. All are jittable."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxls.data.mixing import mix_images

PADDINGS = ("reflect", "zeros")


class View(NamedTuple):
    """Describes a deterministic transformation for evaluation."""

    flipped: bool = False
    shift: int = 0  # pixels along the diagonal


PLAIN_VIEW = View()


class Bins(NamedTuple):
    """Maps D columns to F features, each of which is one column clipped to an interval."""

    columns: Any  # (F,) int32
    low: Any  # (F,)
    high: Any

    def apply(self, vectors: Any) -> Any:
        """Returns the (N, F) features of (N, D) NumPy or JAX `vectors`. NaN stays NaN."""
        return vectors[:, self.columns].clip(self.low[None], self.high[None])


class Normalization(NamedTuple):
    """Holds the per-channel mean and standard deviation of the inputs."""

    mean: Any  # (C,), in the units of the stored values
    std: Any
    bins: Bins | None = None  # for vectors; it is applied first, and gives the C features

    def apply(self, inputs: Any) -> Any:
        """Returns (N, ..., C) NumPy or JAX `inputs` normalized, as float32. A single channel is broadcast to C.

        In (N, D) vectors, NaN is a missing value and becomes 0, the normalized mean.
        """
        inputs = inputs if self.bins is None else self.bins.apply(inputs)
        shape = (1,) * (inputs.ndim - 1) + (-1,)
        normalized = (inputs.astype(np.float32) - self.mean.reshape(shape)) / self.std.reshape(shape)
        if normalized.ndim != 2:
            return normalized
        array_module = normalized.__array_namespace__()
        return array_module.where(array_module.isnan(normalized), 0, normalized)


class Preprocessor(Protocol):
    """Defines the operations that depend on the input kind. `example` is one stored example, without a batch axis."""

    @property
    def position_count(self) -> int:
        """The number of pixels in one model input, or 1 for a vector. It determines the evaluation batch size."""

    def sample_augmentation(self, key: Array, visit_count: Array, stored_shape: tuple[int, ...]) -> Any:
        """Returns the random parameters of `augment`. `key` is per example, and the same for every `visit_count`."""

    def augment(self, example: Array, parameters: Any) -> Array:
        """Returns the view of `example` that `parameters` describe."""

    def apply_view(self, example: Array, view: View) -> Array:
        """Returns `example` transformed by `view`."""

    def mix(self, example: Array, partner: Array, key: Array, *, mixup: float, cutmix: float) -> tuple[Array, Array]:
        """Returns `example` mixed with a `partner` of the same shape, and the partner's scalar weight."""

    def resize(self, batch: Array, scale: float) -> Array:
        """Returns an (N, ...) `batch` of normalized inputs downscaled by `scale`, for progressive resizing."""

    def list_tta_views(self) -> dict[View, float]:
        """Returns the views of test-time augmentation, with weights that sum to 1."""


@dataclasses.dataclass(frozen=True)
class ImagePreprocessor:
    """Crops the model's input from a stored (H, W, C) image."""

    size: tuple[int, int]  # of the crop; a stored image may be larger
    flip: bool = False
    shift: float = 0  # the largest translation beyond the image's edge, as a fraction of the side
    padding: str = "reflect"

    @property
    def position_count(self) -> int:
        return math.prod(self.size)

    def sample_augmentation(self, key: Array, visit_count: Array, stored_shape: tuple[int, ...]) -> Array:
        """Returns (3,): a flip, which is sampled once and then alternates (Jordan 2024), and two random shifts."""
        flip_key, shift_key = jax.random.split(key)
        flipped = self.flip & (jax.random.bernoulli(flip_key) ^ (visit_count % 2 == 1))
        max_shift = (stored_shape[0] - self.size[0]) // 2 + round(self.shift * min(self.size))
        shifts = jax.random.randint(jax.random.fold_in(shift_key, visit_count), (2,), -max_shift, max_shift + 1)
        return jnp.append(flipped.astype(shifts.dtype), shifts)

    def augment(self, example: Array, parameters: Array) -> Array:
        return self.crop(example, parameters[0] == 1, parameters[1], parameters[2])

    def apply_view(self, example: Array, view: View) -> Array:
        return self.crop(example, view.flipped, view.shift, view.shift)

    def crop(
        self, image: Array, flipped: ArrayLike = False, row_shift: ArrayLike = 0, column_shift: ArrayLike = 0
    ) -> Array:
        """Returns the (*size, C) center of the (H, W, C) `image`, flipped and then shifted down and right."""
        height, width, _ = image.shape
        rows = jnp.arange(self.size[0]) + (height - self.size[0]) // 2 - row_shift
        columns = jnp.arange(self.size[1]) + (width - self.size[1]) // 2 - column_shift
        columns = jnp.where(flipped, width - 1 - columns, columns)
        source_rows, source_columns = _reflect_indices(rows, height), _reflect_indices(columns, width)
        cropped = image[source_rows][:, source_columns]
        if self.padding == "reflect":
            return cropped
        return jnp.where((rows == source_rows)[:, None, None] & (columns == source_columns)[None, :, None], cropped, 0)

    def mix(self, example: Array, partner: Array, key: Array, *, mixup: float, cutmix: float) -> tuple[Array, Array]:
        return mix_images(example, partner, key, mixup=mixup, cutmix=cutmix)

    def resize(self, batch: Array, scale: float) -> Array:
        """Resizes (N, H, W, C) bilinearly. `jax.image.resize` transposes the batch, which is slow on a CPU."""
        for axis in () if scale == 1 else (1, 2):
            size = batch.shape[axis]
            new_size = max(1, round(scale * size))
            lower_index, fraction = np.divmod((np.arange(new_size) + 0.5) * size / new_size - 0.5, 1)
            lower, upper = (batch.take(lower_index.astype(np.int32) + step, axis, mode="clip") for step in (0, 1))
            batch = lower + (upper - lower) * np.expand_dims(fraction.astype(np.float32), tuple({0, 1, 2, 3} - {axis}))
        return batch

    def list_tta_views(self) -> dict[View, float]:
        """Returns weights of ½ for the image and ¼ for each shift, divided equally among flips (Jordan 2024)."""
        flips = (False, True) if self.flip else (False,)
        weights = {0: 0.5, 1: 0.25, -1: 0.25}
        return {View(flipped, shift): weight / len(flips) for shift, weight in weights.items() for flipped in flips}


@dataclasses.dataclass(frozen=True)
class VectorPreprocessor:
    """Leaves (D,) vectors unchanged, except for mixing."""

    position_count: int = 1

    def sample_augmentation(self, key: Array, visit_count: Array, stored_shape: tuple[int, ...]) -> None:
        return None

    def augment(self, example: Array, parameters: None) -> Array:
        return example

    def apply_view(self, example: Array, view: View) -> Array:
        return example

    def mix(self, example: Array, partner: Array, key: Array, *, mixup: float, cutmix: float) -> tuple[Array, Array]:
        """A vector has one position, so CutMix replaces all of it or nothing."""
        mixed, weight = mix_images(example[None, None], partner[None, None], key, mixup=mixup, cutmix=cutmix)
        return mixed[0, 0], weight

    def resize(self, batch: Array, scale: float) -> Array:
        return batch

    def list_tta_views(self) -> dict[View, float]:
        return {PLAIN_VIEW: 1.0}


def _reflect_indices(indices: Array, size: int) -> Array:
    return size - 1 - jnp.abs(size - 1 - jnp.abs(indices))
