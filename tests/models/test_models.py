import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from jaxls.errors import InputError
from jaxls.kernels.backend import MATMUL_BACKEND, XLA_BACKEND
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.resnet import RESNETS, Architecture
from jaxls.models.spec import ModelRequest
from tests.models import references

IMAGES = np.random.default_rng(0).normal(size=(6, 13, 11, 3)).astype(np.float32)


def build_model(name, backend, width=1.0):
    return create_model_spec(ModelRequest(name, width)).build(IMAGES, 10, ComputeConfig(backend), 0)


def count_params(model):
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))


@pytest.mark.parametrize(
    ("name", "image_size", "num_classes", "param_count"),
    [
        ("speednet", 32, 10, 1_971_352 - 24 + 10),  # airbench has a stem bias and no head bias
        ("resnet18", 32, 10, 11_173_962),
        ("resnet20", 32, 10, 272_474),
        ("resnet56", 32, 10, 855_770),
        ("resnext29", 32, 10, 9_128_778 + 8 * 3 * 64),  # the usual CIFAR version has a 1×1 stem
        ("resnet18", 224, 1000, 11_689_512),
        ("resnet34", 224, 1000, 21_797_672),
        ("resnet50", 224, 1000, 25_557_032),
        ("resnet101", 224, 1000, 44_549_160),
    ],
)
def test_model_parameter_count_matches_the_published_one(name, image_size, num_classes, param_count):
    model = create_model_spec(ModelRequest(name)).build(
        np.ones((1, image_size, image_size, 3), np.float32), num_classes, ComputeConfig(XLA_BACKEND), 0
    )
    assert count_params(model) == param_count


def test_create_model_spec_with_misspelled_name_suggests_the_nearest():
    with pytest.raises(InputError, match="did you mean 'resnet50'"):
        create_model_spec(ModelRequest("ResNet-50"))


@pytest.mark.parametrize("name", references.PEER_NAMES)
def test_model_with_the_same_weights_matches_the_pytorch_peer(name):
    model, _ = references.build_peer_model(name)
    logits = jax.jit(lambda: nnx.clone(model)(references.IMAGES))()
    assert_allclose(logits, references.read_reference(f"{name} logits"), atol=1e-4)
    assert count_params(model) == references.read_reference(f"{name} parameter count")


@pytest.mark.parametrize(("name", "width"), [("speednet", 0.125), ("resnext29", 1)])
@pytest.mark.slow
def test_model_on_each_backend_gives_the_same_state_logits_and_gradients(name, width, monkeypatch):
    monkeypatch.setitem(RESNETS, "resnext29", Architecture((1, 1), 8, 16, 16, groups=2))
    activations = set()

    def compute_state_and_outputs(backend):
        def activate_with_softplus(feature_maps, scale, shift, shortcut, activation):
            """Rounding can put a value on either side of 0, where ReLU's gradient is discontinuous."""
            activation = jax.nn.softplus if activation is jax.nn.relu else activation
            activations.add(activation)
            return backend.activate(feature_maps, scale, shift, shortcut, activation)

        smooth_backend = dataclasses.replace(backend, activate=activate_with_softplus)
        graph, params, rest = nnx.split(build_model(name, smooth_backend, width), nnx.Param, ...)

        def compute_loss(params, rest):
            logits = nnx.merge(graph, params, rest, copy=True)(IMAGES)
            return jnp.sin(logits).sum(), logits

        return (params, rest), jax.jit(jax.grad(compute_loss, has_aux=True))(params, rest)

    (state, outputs), (expected_state, expected_outputs) = map(compute_state_and_outputs, (MATMUL_BACKEND, XLA_BACKEND))
    assert (jax.nn.softplus in activations) == (name == "resnext29")
    chex.assert_trees_all_equal(state, expected_state)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=3e-4 * np.abs(b).max()), outputs, expected_outputs)


def test_speednet_stem_on_correlated_images_gives_identity_covariance():
    images = IMAGES.cumsum(1).cumsum(2) / 10
    model = create_model_spec(ModelRequest("speednet", 0.1)).build(images, 10, ComputeConfig(XLA_BACKEND), 0)
    features = np.asarray(XLA_BACKEND.convolve(images, model.whitening[...], 1, 0)).reshape(-1, 24)
    assert_allclose(features[:, :12].T @ features[:, :12] / len(features), np.eye(12), atol=0.2)
    assert_allclose(features[:, 12:], -features[:, :12], atol=1e-5)
