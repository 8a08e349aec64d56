import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxls
from jaxls.errors import InputError

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(0, 3, (4, 3)).astype(np.float32), RNG.integers(2, size=(4, 3))
compute_loss = jax.jit(jaxls.binary_cross_entropy, static_argnames="reduction")
compute_loss_and_grad = jax.jit(jax.value_and_grad(jaxls.binary_cross_entropy))


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(bool), RNG.random((4, 3))], ids=["int", "bool", "float"])
def test_binary_cross_entropy_with_each_label_dtype_matches_optax(labels):
    targets = (0.8 * labels + 0.1).astype(np.float32)
    loss, gradient = compute_loss_and_grad(LOGITS, labels, 0.2)
    assert_allclose(loss, jax.jit(optax.sigmoid_binary_cross_entropy)(LOGITS, targets).mean(), rtol=1e-6)
    assert_allclose(gradient, (1 / (1 + np.exp(-LOGITS)) - targets) / 12, atol=1e-7)


@pytest.mark.parametrize("shape", [(4,), (4, 3)])
def test_binary_cross_entropy_with_example_or_element_weights_gives_the_weighted_mean(shape):
    weights = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    element_weights = np.broadcast_to(weights.reshape(4, -1), (4, 3))
    expected = element_weights * np.logaddexp(0, (1 - 2 * LABELS) * LOGITS)
    is_ignored = element_weights == 0
    inputs = np.where(is_ignored, np.nan, LOGITS), np.where(is_ignored, -100, LABELS)
    assert_allclose(compute_loss(*inputs, weights=weights, reduction="none"), expected, rtol=1e-5)
    loss, gradient = compute_loss_and_grad(*inputs, weights=weights)
    assert_allclose(loss, expected.sum() / element_weights.sum(), rtol=1e-5)
    assert_array_equal(gradient == 0, is_ignored)


@pytest.mark.parametrize(
    ("logit", "label", "epsilon", "expected_loss", "expected_gradient"),
    [
        (40, 1, 0, np.exp(-40), -np.exp(-40)),
        (-40, 0, 0, np.exp(-40), np.exp(-40)),
        (1e30, 0, 0, 1e30, 1),
        (1e4, 1, 0.1, 500, 0.05),
        (0, 1, 0, np.log(2), -0.5),
        (np.inf, 1, 0, 0, 0),
        (-np.inf, 0, 0.1, 0, 0),
        (-np.inf, 1, 0.1, np.inf, -0.95),
    ],
)
def test_binary_cross_entropy_with_extreme_logits_is_exact(logit, label, epsilon, expected_loss, expected_gradient):
    actual = compute_loss_and_grad(np.float32(logit), label, float(epsilon))
    assert_allclose(actual, (expected_loss, expected_gradient), rtol=1e-5)


def test_binary_cross_entropy_with_masked_bfloat16_class_averages_the_others_in_float32():
    logits = LOGITS.astype(jnp.bfloat16)
    logits[:, 2] = jnp.finfo(jnp.bfloat16).min
    loss = compute_loss(logits, LABELS * [1, 1, 0], 0.1)
    assert loss.dtype == np.float32
    assert_allclose(loss, compute_loss(logits[:, :2].astype(np.float32), LABELS[:, :2], 0.1), rtol=1e-6)


def test_binary_cross_entropy_with_axis_name_is_the_global_mean():
    weights = np.float32([1, 0, 2, 5])
    losses = jax.pmap(lambda z, y, w: jaxls.binary_cross_entropy(z, y, weights=w, axis_name="i"), "i")(
        LOGITS, LABELS, weights
    )
    assert_allclose(losses, [compute_loss(LOGITS, LABELS, weights=weights)] * 4, rtol=1e-6)


def test_binary_cross_entropy_with_traced_out_of_range_label_is_nan():
    assert np.isnan(compute_loss_and_grad(np.float32(0), 2, 0.0)).all()


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS[:, 0], {}, "labels of the same shape"),
        (2 * LABELS - 1, {}, "from 0 to 1, but one is -1"),
        (LABELS * np.nan, {}, "one is nan"),
        (LABELS.astype(str), {}, "integers, booleans or floats"),
        (LABELS, {"weights": np.ones(3)}, "one value for each example"),
        (LABELS, {"weights": -np.ones(4)}, "negative"),
        (LABELS, {"label_smoothing": 2}, "at most 1"),
        (LABELS, {"reduction": "average"}, "unknown reduction"),
    ],
)
def test_binary_cross_entropy_with_invalid_arguments_raises(labels, options, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: jaxls.binary_cross_entropy(LOGITS, labels, **options))


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        (LOGITS[:, :1], LABELS[:, 0]),
        (LOGITS[:, :1], LABELS[:, :1]),
        (LOGITS[:, :1], 1.0 * LABELS[:, :1]),
        (LOGITS[:, 0], LABELS[:, 0]),
        (LOGITS, LABELS.astype(bool)),
        (LOGITS, np.ones((4, 3))),
    ],
)
def test_cross_entropy_with_binary_or_multi_label_head_suggests_binary_cross_entropy(logits, labels):
    with pytest.raises(InputError, match="use binary_cross_entropy"):
        jax.eval_shape(lambda: jaxls.cross_entropy(logits, labels))
