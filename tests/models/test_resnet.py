import math

import jax
import numpy as np
import pytest
from flax import nnx

from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest


def build_cifar100_model(name):
    sample = np.zeros((1, 32, 32, 3), np.float32)
    return create_model_spec(ModelRequest(name)).build(sample, 100, ComputeConfig(XLA_BACKEND), 0)


@pytest.mark.parametrize(
    ("name", "expected_count"),
    # The first two are the counts of the OLS authors' models.
    [("resnext29_2x64d", 9_221_028), ("resnet56_bottleneck", 614_452), ("resnext29", 9_222_564)],
)
def test_resnet_with_100_classes_has_expected_parameter_count(name, expected_count):
    params = nnx.state(build_cifar100_model(name), nnx.Param)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected_count


def test_resnext29_2x64d_initialization_is_uniform_within_pytorch_bounds():
    model = build_cifar100_model("resnext29_2x64d")
    block = model.blocks[0]
    for variable, fan_in in [
        (model.stem.conv.kernel, 3),
        (block.layers[1].conv.kernel, 3 * 3 * 64),
        (block.projection.conv.kernel, 64),
        (model.head.bias, 1024),
    ]:
        assert 0.9 < np.abs(np.asarray(variable[...])).max() * math.sqrt(fan_in) <= 1


def test_resnet56_initialization_is_he_normal_with_zero_head_bias():
    model = build_cifar100_model("resnet56")
    expected_stem = np.random.default_rng(0).standard_normal((3, 3, 3, 16), "float32") * math.sqrt(2 / (3 * 3 * 16))
    np.testing.assert_array_equal(model.stem.conv.kernel[...], expected_stem)
    assert not np.asarray(model.head.bias[...]).any()
