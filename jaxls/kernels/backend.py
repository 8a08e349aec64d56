"""Convolution backends: a feature map layout and its kernels. Model parameters do not depend on the backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxls.kernels import xla
from jaxls.kernels.affine import Activation
from jaxls.kernels.cpu import batch_norm, convolution, onednn
from jaxls.kernels.substitution import substitute_cpu_kernels


@dataclasses.dataclass(frozen=True)
class ConvBackend:
    """A channels-last layout of feature maps, and the kernels for that layout.

    Attributes:
        batch_axis: 0 for (N, H, W, C) feature maps, or 2 for (H, W, N, C).
        convolve: `(feature_maps, kernel, stride, padding, pool, nominal_batch_size)`, with an HWIO `kernel`. The
            convolution is grouped if `kernel` has fewer input channels than `feature_maps`. `pool` appends a 2×2 max
            pool, which drops an odd last row or column. The algorithm is chosen for `nominal_batch_size` instead of
            the actual one, so that rounding does not depend on the device count.
        overlapping_pool: Returns the 3×3 max pool, at stride 2 with a padding of 1, of non-negative feature maps.
        global_pool: Returns the (N, C) spatial maxima. The first of tied values gets the gradient.
        compute_moments: `(feature_maps, group_count)`. Returns the (G, C) float32 mean and mean square of each of G
            equal groups of consecutive examples.
        activate: `(feature_maps, scale, shift, shortcut, activation)`. Returns
            `activation(feature_maps * scale + shift + shortcut)`, computed in float32 and cast to the input dtype.
            `scale` and `shift` are (G, C), with a row for each such group, and `shortcut` may be `None`.
        get_compiler_options: Returns the `compiler_options` for a `jax.jit` that calls these kernels.
        optimize_user_function: Returns an equivalent of a function of arrays that does not call these kernels itself.
    """

    batch_axis: int
    convolve: Callable[..., Array]
    overlapping_pool: Callable[[Array], Array]
    global_pool: Callable[[Array], Array]
    compute_moments: Callable[[Array, int], tuple[Array, ...]]
    activate: Callable[[Array, Array, Array, Array | None, Activation], Array]
    get_compiler_options: Callable[[], dict[str, Any]] = dict
    optimize_user_function: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function

    @property
    def is_batch_major(self) -> bool:
        return self.batch_axis == 0

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(3) if axis != self.batch_axis)

    def to_layout(self, images: Array) -> Array:
        """Transposes (N, H, W, C) `images` to this backend's layout."""
        return jnp.moveaxis(images, 0, self.batch_axis)


XLA_BACKEND = ConvBackend(0, xla.convolve, xla.overlapping_pool, xla.global_pool, xla.compute_moments, xla.activate)
"""The (N, H, W, C) layout with XLA's convolution, for GPUs and TPUs."""

XLA_CPU_BACKEND = dataclasses.replace(XLA_BACKEND, optimize_user_function=substitute_cpu_kernels)
"""`XLA_BACKEND` for users' modules on a CPU, whose convolutions and pools it replaces."""

MATMUL_BACKEND = ConvBackend(
    2,
    convolution.convolve,
    convolution.overlapping_pool,
    convolution.global_pool,
    batch_norm.compute_moments,
    batch_norm.activate,
)
"""The (H, W, N, C) layout with matmul-based convolutions, for CPUs, where XLA's convolution is slow."""

ONEDNN_BACKEND = dataclasses.replace(
    MATMUL_BACKEND,
    convolve=functools.partial(convolution.convolve, use_onednn=True),
    get_compiler_options=onednn.get_compiler_options,
)
"""`MATMUL_BACKEND` with oneDNN for layers with few channels, for bfloat16 on x86. It is no faster in float32."""
