import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.layers import BatchNorm, ComputeConfig, Head, LinearProbe

IMAGES = np.random.default_rng(0).normal(size=(6, 13, 11, 3)).astype(np.float32)


def test_linear_probe_on_features_applies_its_head():
    kernel = np.arange(6.0).reshape(3, 2)
    probe = LinearProbe(Head(kernel))
    assert_allclose(probe(IMAGES[:, 0, 0]), IMAGES[:, 0, 0] @ kernel, rtol=1e-5)


@pytest.mark.parametrize("device_count", [1, 2, 3])
def test_batch_norm_on_any_device_count_normalizes_fixed_groups(device_count):
    def normalize(images):
        return BatchNorm(3, ComputeConfig(XLA_BACKEND, norm_group_size=3, axis_name="i"))(images)

    actual = jax.pmap(normalize, "i")(IMAGES.reshape(device_count, -1, *IMAGES.shape[1:]))
    groups = IMAGES.reshape(2, -1, 3)
    expected = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    assert_allclose(np.reshape(actual, groups.shape), expected, atol=1e-4)
