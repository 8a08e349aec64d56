"""A user's channels-last array in the layout of the CPU kernels, with the steps of its batch norm deferred."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxls.kernels.affine import Activation
from jaxls.kernels.cpu import batch_norm
from jaxls.kernels.cpu.gather import flatten_pixels


@dataclasses.dataclass(frozen=True)
class FeatureMaps:
    """The array `source * scale + shift + shortcut`, which one pass computes together with any activation.

    Attributes:
        shape: The user's shape, (N, 1, ..., 1, H, W, C).
        source: (H·W, N·C).
        affine: The (1, N·C) float32 scale and shift, if any.
        shortcut: (H·W, N·C), if there is one. It requires `affine`.
    """

    shape: tuple[int, ...]
    source: Array
    affine: tuple[Any, Any] | None = None
    shortcut: Array | None = None

    @classmethod
    def from_array(cls, array: Array) -> FeatureMaps:
        """Transposes an (N, 1, ..., 1, H, W, C) `array`."""
        return cls(array.shape, flatten_pixels(jnp.moveaxis(array.reshape(len(array), *array.shape[-3:]), 0, 2)))

    def to_array(self) -> Array:
        """Returns the array in the user's layout."""
        return jnp.moveaxis(self.pixels.reshape(*self.shape[-3:-1], self.shape[0], -1), 2, 0).reshape(self.shape)

    @functools.cached_property
    def pixels(self) -> Array:
        """The (H·W, N·C) values."""
        return self.activate(lambda values: values)

    def activate(self, activation: Activation) -> Array:
        """Returns `activation(pixels)`, for an elementwise function that preserves the dtype."""
        if self.affine is None:
            return activation(self.source)
        shortcut = None if self.shortcut is None else self.shortcut[:, None, None]
        return flatten_pixels(batch_norm.activate(self.source[:, None, None], *self.affine, shortcut, activation))

    def broadcast_operand(self, operand: Any) -> Any:
        """Returns an `operand` that broadcasts against the array as one that broadcasts against `pixels`."""
        if isinstance(operand, FeatureMaps) and operand.shape == self.shape:
            return operand.pixels
        if not jnp.ndim(operand := to_array(operand)):
            return operand
        spatial_shape = (1, 1) if operand.shape[-3:-1] == (1, 1) else self.shape[-3:-1]
        operand = jnp.broadcast_to(operand, (*self.shape[:-3], *spatial_shape, self.shape[-1]))
        # If XLA fused this broadcast into the pass over the pixels, it would compute a channel index for each element.
        return lax.optimization_barrier(FeatureMaps.from_array(operand).source)

    def defer_operation(self, name: str, operand: Any) -> FeatureMaps | None:
        """Returns the result of the primitive `name` on the array and `operand`, if that needs no pass of its own."""
        if name not in ("add", "sub", "mul") or self.shortcut is not None or self.source.dtype != jnp.float32:
            return None
        if jnp.ndim(operand := self.broadcast_operand(operand)) == 0:
            return None
        if len(operand) > 1:
            return dataclasses.replace(self, shortcut=operand) if name == "add" and self.affine else None
        scale, shift = self.affine or (jnp.ones_like(operand), jnp.zeros_like(operand))
        if name == "mul":
            return dataclasses.replace(self, affine=(scale * operand, shift * operand))
        return dataclasses.replace(self, affine=(scale, shift + operand if name == "add" else shift - operand))


def to_array(value: Any) -> Any:
    """Returns `value` in the user's layout."""
    return value.to_array() if isinstance(value, FeatureMaps) else value
