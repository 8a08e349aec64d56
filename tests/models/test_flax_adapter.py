"""Tests the adapter on typical user modules, called as the trainer calls them."""

import functools
import re
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from jaxls.errors import InputError
from jaxls.kernels.backend import XLA_CPU_BACKEND
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest

IMAGES = np.random.default_rng(0).normal(2, size=(4, 6, 5, 3)).astype(np.float32)


class NnxNet(nnx.Module):
    def __init__(self, num_classes, width=8, *, rngs):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.conv = nnx.Conv(3, width, (3, 3), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)
        self.scale = jnp.full((), 2.0)

    def __call__(self, images):
        return self.scale * self.head(self.dropout(self.conv(self.norm(images))).mean((1, 2)))


class NnxExplicitMode(NnxNet):
    def __init__(self, rngs):
        super().__init__(5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5)

    # An annotation that is imported only for type checkers must not be evaluated.
    def __call__(self, images: Unimported, train, rngs):  # noqa: F821
        feature_maps = self.conv(self.norm(images, use_running_average=not train))
        return self.head(self.dropout(feature_maps, deterministic=not train, rngs=rngs).mean((1, 2)).squeeze())


def make_sequential(num_classes, image_shape, rngs):
    return nnx.Sequential(
        nnx.BatchNorm(3, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.relu,
        lambda feature_maps: feature_maps.reshape(len(feature_maps), -1),
        nnx.Linear(np.prod(image_shape), num_classes, rngs=rngs),
    )


def apply_linen_layers(images, train, width, num_classes):
    feature_maps = linen.Conv(width, (3, 3))(linen.BatchNorm(not train, momentum=0.5)(images))
    return linen.Dense(num_classes)(linen.Dropout(0.5)(feature_maps, deterministic=not train).mean((1, 2)))


class LinenArgument(linen.Module):
    num_classes: int
    width: int = 8

    @linen.compact
    def __call__(self, images, train: bool):
        return apply_linen_layers(images, train, self.width, self.num_classes)


class LinenField(linen.Module):
    training: bool

    @linen.compact
    def __call__(self, images):
        return apply_linen_layers(images, self.training, 8, 5)


class LinenSetup(linen.Module):
    num_classes: int

    def setup(self):
        self.norm, self.head = linen.BatchNorm(momentum=0.5), linen.Dense(self.num_classes)
        self.dropout = linen.Dropout(0.5)

    def __call__(self, images, *, deterministic=True):
        return self.head(self.dropout(self.norm(images, deterministic), deterministic).mean((1, 2)))


class AlwaysTraining(linen.Module):
    @linen.compact
    def __call__(self, images):
        return apply_linen_layers(images, True, 8, 5)


class AuxiliaryOutput(NnxNet):
    def __call__(self, images, train):
        logits = super().__call__(images)
        return (logits, logits) if train else logits


module_instance = LinenArgument(5)
partial_factory = functools.partial(NnxNet, width=6)


def make_wrong_class_count(rngs):
    return NnxNet(7, rngs=rngs)


def make_scaled(width, rngs):
    return NnxNet(5, round(8 * width), rngs=rngs)


def make_wrong_channel_count(rngs):
    return nnx.Linear(7, 5, rngs=rngs)


def make_parameterless():
    return nnx.Sequential(nnx.relu)


def make_non_module():
    return nnx.relu


def make_with_required_argument(depth):
    return depth


@pytest.fixture(autouse=True)
def _register_user_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "user_module", sys.modules[__name__])


def build_model(name, seed=0, width=1, module="user_module"):
    return create_model_spec(ModelRequest(f"{module}:{name}", width)).build(
        IMAGES, 5, ComputeConfig(XLA_CPU_BACKEND, axis_name="devices"), seed
    )


def split_model(model):
    graph, state = nnx.graphdef(model), nnx.state(model, nnx.Param, nnx.BatchStat, ...)
    model.set_attributes(use_running_average=True)
    return graph, nnx.graphdef(model), tuple(map(nnx.to_pure_dict, state))


def make_train_fn(graph, device_count):
    """Returns a function from `(state, seed)` to the logits, gradients and new batch statistics."""

    def step(state, images, keys):
        def compute_loss(params):
            model = nnx.merge(graph, params, *state[1:])
            logits, _ = model.compute_outputs(images, keys)
            return jnp.sin(logits).sum(), (logits, nnx.to_pure_dict(nnx.state(model, nnx.BatchStat)))

        gradients, (logits, statistics) = jax.grad(compute_loss, has_aux=True)(state[0])
        return jax.lax.all_gather(logits, "devices", tiled=True), jax.lax.psum(gradients, "devices"), statistics

    mapped = jax.pmap(step, "devices", in_axes=(None, 0, 0))

    def train(state, seed):
        keys = jax.random.split(jax.random.key(seed), len(IMAGES)).reshape(device_count, -1)
        results = mapped(state, IMAGES.reshape(device_count, -1, *IMAGES.shape[1:]), keys)
        return jax.tree.map(lambda values: np.asarray(values)[0], results)

    return train


@pytest.mark.parametrize(
    "name", ["NnxNet", "NnxExplicitMode", "make_sequential", "LinenArgument", "LinenField", "LinenSetup"]
)
@pytest.mark.slow
def test_adapter_on_one_or_two_devices_gives_the_same_training_results(name):
    graph, evaluation_graph, state = split_model(build_model(name))
    train = make_train_fn(graph, 2)
    logits, gradients, statistics = results = train(state, 0)
    chex.assert_trees_all_close(results, make_train_fn(graph, 1)(state, 0), rtol=1e-7, atol=1e-4)
    assert all(values.any() for values in jax.tree.leaves(gradients))
    mean, variance = jax.tree.leaves(statistics)
    assert_allclose(mean, IMAGES.mean((0, 1, 2)) / 2, atol=1e-5)
    assert_allclose(variance, (IMAGES.var((0, 1, 2)) + 1) / 2, atol=1e-5)
    assert not np.allclose(train(state, 1)[0], logits)

    # With dropout or batch statistics, an image's logits would depend on its index or on the other images.
    evaluate = jax.jit(lambda images: nnx.merge(evaluation_graph, *state)(images))
    assert_allclose(evaluate(IMAGES[[1, 0, 0, 0]])[1], evaluate(IMAGES)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["NnxNet", "module_instance"])
def test_adapter_graph_from_another_seed_gives_the_same_results(name):
    (first_graph, _, first_state), (graph, _, state) = (
        split_model(build_model(name, 0)),
        split_model(build_model(name, 1)),
    )
    train = make_train_fn(first_graph, 1)
    chex.assert_trees_all_equal(train(state, 0), make_train_fn(graph, 1)(state, 0))
    assert not np.allclose(train(state, 0)[0], train(first_state, 0)[0])


@pytest.mark.parametrize(("name", "channels"), [("make_scaled", 4), ("NnxNet", 8), ("partial_factory", 6)])
def test_adapter_passes_width_only_if_it_is_a_multiplier(name, channels):
    assert (3, 3, 3, channels) in [param.shape for param in build_model(name, width=0.5).params.values()]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nnxnet", "did you mean 'NnxNet'"),
        ("make_wrong_class_count", r"logits of shape \(2, 5\), not \(2, 7\)"),
        ("make_wrong_channel_count", "contracting dimensions"),
        ("make_parameterless", "no parameters"),
        ("make_non_module", "must return an NNX or Linen module"),
        ("make_with_required_argument", "depth"),
        ("AlwaysTraining", "active in evaluation"),
        ("AuxiliaryOutput", "only the logits"),
    ],
)
def test_adapter_with_invalid_module_raises_a_one_line_error(name, message):
    with pytest.raises(InputError, match=message) as error_info:
        build_model(name)
    assert "user_module" in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_adapter_with_the_documented_example_gives_nonzero_gradients(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    Path("my_model.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    monkeypatch.syspath_prepend(tmp_path)
    graph, _, state = split_model(build_model("Net", module="my_model"))
    logits, gradients, _ = make_train_fn(graph, 1)(state, 0)
    assert logits.shape == (4, 5)
    assert all(values.any() for values in jax.tree.leaves(gradients))
