import dataclasses
import functools
import os
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.reference_backend import REFERENCE_BACKEND
from jaxls.kernels.backend import MATMUL_BACKEND, ONEDNN_BACKEND, XLA_BACKEND
from jaxls.kernels.cpu import winograd
from jaxls.runtime.compute_policy import select_compute_policy
from jaxls.runtime.data_parallel import COMPILER_OPTIONS

all_backends = pytest.mark.parametrize(
    "backend", [MATMUL_BACKEND, ONEDNN_BACKEND, XLA_BACKEND], ids=["matmul", "onednn", "xla"]
)
both_layouts = pytest.mark.parametrize("backend", [MATMUL_BACKEND, XLA_BACKEND], ids=["matmul", "xla"])
requires_onednn = pytest.mark.skipif(
    select_compute_policy("auto", on_cpu=True, uses_backend=True).backend is not ONEDNN_BACKEND,
    reason="needs fast bfloat16",
)


def compute_value_and_grads(function, *arguments, backend=XLA_BACKEND):
    @functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS["cpu"] | backend.get_compiler_options())
    def compute(*arguments):
        value, vjp_fn = jax.vjp(function, *arguments)
        return value, *vjp_fn(jnp.sin(jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape))

    return compute(*arguments)


def wrap_for_layout(backend, function, dtype=jnp.float32):
    def wrapped(images, *rest):
        feature_maps = function(backend.to_layout(images.astype(dtype)), *rest)
        return jnp.moveaxis(feature_maps, backend.batch_axis, 0).astype(jnp.float32)

    return wrapped


def assert_convolution_matches_lax(
    backend, shape, out_channels, size=3, stride=1, padding=1, groups=1, pool=False, dtype=jnp.float32
):
    tolerance = 3e-5 if dtype == jnp.float32 else 3e-2
    rng = np.random.default_rng(0)
    images = rng.normal(size=shape).astype(np.float32)
    kernel = rng.normal(size=(size, size, shape[-1] // groups, out_channels)).astype(np.float32)

    def convolve_with_lax(images, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        group_operands = zip(jnp.split(images, groups, -1), jnp.split(kernel, groups, -1), strict=True)
        strides, paddings = (stride,) * 2, [(padding,) * 2] * 2
        feature_maps = jnp.concatenate(
            [
                lax.conv_general_dilated(*operands, strides, paddings, dimension_numbers=layout)
                for operands in group_operands
            ],
            -1,
        )
        return (
            lax.reduce_window(feature_maps, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
            if pool
            else feature_maps
        )

    convolve = wrap_for_layout(
        backend, lambda feature_maps, kernel: backend.convolve(feature_maps, kernel, stride, padding, pool), dtype
    )
    results = compute_value_and_grads(convolve, images, kernel, backend=backend)
    for actual, expected in zip(results, compute_value_and_grads(convolve_with_lax, images, kernel), strict=True):
        assert actual.shape == expected.shape
        assert np.linalg.norm(np.subtract(actual, expected)) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(("size", "stride", "max_tile_size"), [(3, 1, 7), (3, 2, 7), (5, 1, 5)])
def test_winograd_transforms_of_each_tile_size_correlate_in_float32(size, stride, max_tile_size):
    rng = np.random.default_rng(0)
    for tile_size in range(1, max_tile_size + 1):
        inputs, filters, outputs = map(np.float32, winograd._make_transforms(tile_size, stride, size))
        signal, taps = rng.standard_normal(len(inputs), np.float32), rng.standard_normal(size, np.float32)
        actual = outputs @ ((inputs @ signal) * (filters @ taps))
        np.testing.assert_allclose(actual, np.correlate(signal, taps)[::stride], atol=1e-5)


@pytest.mark.parametrize(
    ("tile_size", "spatial_shape", "size", "stride"),
    [
        *((tile_size, *case) for tile_size in (1, 4, 7) for case in (((13, 8), 3, 1), ((17, 8), 3, 2))),
        (7, (3, 2), 3, 1),
        (5, (13, 8), 5, 1),
    ],
)
def test_winograd_with_small_and_large_tiles_matches_lax(tile_size, spatial_shape, size, stride, monkeypatch):
    monkeypatch.setattr(winograd, "_select_tile_size", lambda *_: tile_size)
    backend = dataclasses.replace(MATMUL_BACKEND, convolve=MATMUL_BACKEND.convolve.__wrapped__)  # `jit` would cache it
    assert_convolution_matches_lax(backend, (3, *spatial_shape, 8), 5, size, stride, size // 2)


@all_backends
@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [
        ((2, 31, 31, 24), 3, 1, 1),
        ((1, 1, 1, 9), 3, 1, 1),
        ((3, 7, 10, 3), 3, 1, 1),
        ((3, 9, 8, 8), 3, 2, 1),
        ((3, 7, 8, 8), 1, 2, 0),
        ((3, 5, 6, 1), 2, 1, 0),
        ((2, 11, 12, 3), 7, 2, 3),
    ],
)
def test_convolve_in_float32_matches_lax(backend, shape, size, stride, padding):
    assert_convolution_matches_lax(backend, shape, 6, size, stride, padding)


@all_backends
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("channels", [32, 64], ids=["narrow", "wide"])
@pytest.mark.slow
def test_convolve_in_bfloat16_matches_lax(backend, stride, channels):
    assert_convolution_matches_lax(backend, (16, 15, 15, channels), 64, stride=stride, dtype=jnp.bfloat16)


@all_backends
@pytest.mark.parametrize(
    ("channels", "stride", "groups", "pool"),
    [(8, 1, 1, True), (3, 1, 1, True), (16, 1, 2, False), (6, 2, 3, False), (16, 1, 2, True)],
)
def test_convolve_with_pooling_or_groups_matches_lax(backend, channels, stride, groups, pool):
    assert_convolution_matches_lax(backend, (3, 9, 6, channels), 6, stride=stride, groups=groups, pool=pool)


@both_layouts
@pytest.mark.parametrize("spatial_shape", [(4, 4), (7, 5)])
@pytest.mark.parametrize(
    "pool",
    [
        lambda backend: lambda feature_maps: backend.convolve(feature_maps, jnp.eye(3)[None, None], 1, 0, pool=True),
        lambda backend: backend.overlapping_pool,
        lambda backend: lambda feature_maps: backend.to_layout(backend.global_pool(feature_maps)[:, None, None]),
    ],
    ids=["fused", "overlapping", "global"],
)
def test_pooling_with_ties_matches_the_reference_gradient(backend, pool, spatial_shape):
    images = np.random.default_rng(0).integers(1, 4, size=(2, *spatial_shape, 3)).astype(np.float32)
    actual = compute_value_and_grads(wrap_for_layout(backend, pool(backend)), images)
    expected = compute_value_and_grads(pool(REFERENCE_BACKEND), images)
    chex.assert_trees_all_close(actual, expected, rtol=1e-7, atol=1e-6)


@both_layouts
@pytest.mark.parametrize("has_shortcut", [False, True])
def test_batch_norm_custom_gradients_match_autodiff(backend, has_shortcut):
    images, shortcuts = np.random.default_rng(0).normal(size=(2, 4, 5, 4, 6)).astype(np.float32)

    def compute_results(backend):
        def normalize(feature_maps, shortcuts, bias):
            mean, mean_square = backend.compute_moments(feature_maps, 2)
            shortcut = backend.to_layout(shortcuts) if has_shortcut else None
            return backend.activate(feature_maps, lax.rsqrt(mean_square), bias - mean, shortcut, jax.nn.silu)

        return compute_value_and_grads(
            wrap_for_layout(backend, normalize), images, shortcuts, np.ones((1, 6), np.float32)
        )

    chex.assert_trees_all_close(compute_results(backend), compute_results(REFERENCE_BACKEND), rtol=1e-7, atol=2e-5)


@pytest.fixture
def xla_optimizations():
    """Compiles as users do. conftest.py disables most optimizations."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@all_backends
def test_all_kernels_with_xla_optimizations_match_the_reference_gradients(backend, xla_optimizations):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(4, 14, 12, 3)).astype(np.float32)
    kernels = [rng.normal(size=(3, 3, channels, 8)).astype(np.float32) / channels for channels in (3, 8, 8)]

    def compute_results(backend):
        def compute_features(images, stem_kernel, kernel, strided_kernel):
            shortcut = backend.convolve(backend.to_layout(images), stem_kernel, 1, 1, pool=True)
            feature_maps = backend.convolve(shortcut, kernel, 1, 1)
            mean, mean_square = backend.compute_moments(feature_maps, 4)
            feature_maps = backend.activate(feature_maps, lax.rsqrt(mean_square), -mean, shortcut, jax.nn.softplus)
            return backend.global_pool(backend.convolve(backend.overlapping_pool(feature_maps), strided_kernel, 2, 1))

        return compute_value_and_grads(compute_features, images, *kernels, backend=backend)

    for actual, expected in zip(compute_results(backend), compute_results(REFERENCE_BACKEND), strict=True):
        assert np.linalg.norm(np.subtract(actual, expected)) < 3e-5 * np.linalg.norm(expected)


@requires_onednn
@pytest.mark.parametrize("stride", [1, 2])
def test_onednn_backend_with_few_channels_lowers_all_three_convolutions_to_onednn(stride):
    """If XLA stopped lowering them to oneDNN, the results would stay correct and only the speed would change."""

    def compute_loss(feature_maps, kernel):
        return jnp.sum(ONEDNN_BACKEND.convolve(feature_maps, kernel, stride, 1) ** 2)

    lowered = jax.jit(jax.grad(compute_loss, (0, 1))).lower(
        jnp.ones((8, 8, 4, 16), jnp.bfloat16), jnp.ones((3, 3, 16, 16))
    )
    assert lowered.compile(ONEDNN_BACKEND.get_compiler_options()).as_text().count("__onednn$convolution") == 3


CACHED_CONVOLUTION_SCRIPT = """
import jax, jax.numpy as jnp
from jaxls.kernels.backend import ONEDNN_BACKEND
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
options = ONEDNN_BACKEND.get_compiler_options()
convolve = jax.jit(lambda *operands: ONEDNN_BACKEND.convolve(*operands, 1, 1), compiler_options=options)
print(convolve(jnp.ones((24, 24, 50, 24), jnp.bfloat16), jnp.ones((3, 3, 24, 64))).max())
"""


@requires_onednn
def test_onednn_backend_with_cache_from_fewer_cores_gives_the_correct_result():
    for core_count in ("1", "4"):
        command, environment = (
            [sys.executable, "-c", CACHED_CONVOLUTION_SCRIPT],
            os.environ | {"PJRT_NPROC": core_count},
        )
        assert subprocess.run(command, env=environment, capture_output=True, text=True).stdout == "216\n"
