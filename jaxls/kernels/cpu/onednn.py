"""A stride-1 convolution of (H, W, N, C) inputs and both its gradients, each as a oneDNN forward convolution.

XLA can lower a forward convolution to oneDNN, which runs near peak throughput even with few channels, but cannot lower
the gradients that JAX derives. If compiled without `get_compiler_options`, these kernels are correct but slow.
"""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def get_compiler_options() -> dict[str, Any]:
    """Returns the XLA options that enable oneDNN convolutions."""
    core_count = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or _count_usable_cores()
    return {
        "xla_cpu_experimental_onednn_custom_call": True,
        # An executable has scratch memory for XLA's thread count at compile time, and aborts with more threads.
        # This option changes no result; it adds the thread count to the compilation cache key.
        "xla_cpu_parallel_codegen_split_count": max(int(core_count), jax.local_device_count()),
    }


def _count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(feature_maps: Array, kernel: Array, padding: int) -> Array:
    """Returns the (H', W', N, F) convolution at stride 1. The HWIO `kernel` must have the dtype of the input."""
    return _correlate(feature_maps, kernel, padding, padding)


def _convolve_forward(feature_maps: Array, kernel: Array, padding: int) -> tuple[Array, tuple[Array, Array]]:
    return convolve(feature_maps, kernel, padding), (feature_maps, kernel)


def _convolve_backward(padding: int, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    feature_maps, kernel = residuals
    row_padding, column_padding = (size - 1 - padding for size in kernel.shape[:2])
    input_grad = _correlate(gradient, jnp.flip(kernel, (0, 1)).swapaxes(2, 3), row_padding, column_padding)
    # With N and C swapped, the kernel gradient is a convolution that uses the output gradient as its kernel.
    return input_grad, _correlate(feature_maps.swapaxes(2, 3), gradient, padding, padding)


convolve.defvjp(_convolve_forward, _convolve_backward)


def _correlate(feature_maps: Array, kernel: Array, row_padding: int, column_padding: int) -> Array:
    """Convolves the batch as a single (H, W·N, C) image, with the kernel dilated by N along the width."""
    height, width, batch_size, channels = feature_maps.shape
    # The barriers stop XLA from fusing adjacent ops into the convolution, which oneDNN would reject or round.
    image, kernel = lax.optimization_barrier((feature_maps.reshape(1, height, width * batch_size, channels), kernel))
    outputs = lax.conv_general_dilated(
        image,
        kernel,
        window_strides=(1, 1),
        padding=[(row_padding,) * 2, (column_padding * batch_size,) * 2],
        rhs_dilation=(1, batch_size),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return lax.optimization_barrier(outputs).reshape(outputs.shape[1], -1, batch_size, outputs.shape[3])
