import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jaxls
from jaxls.errors import InputError

LOGITS = np.array([2.0, 1.0, 0.0], np.float32)
TWO_ROWS = np.stack([LOGITS, LOGITS])
INF = np.inf


def call_cross_entropy(logits, labels, epsilon=0.1, **options):
    return jaxls.cross_entropy(logits, labels, epsilon, **options)


def call_uniform_method(logits, labels, epsilon=0.1, **options):
    method = jaxls.uniform(epsilon)
    return method.loss(method.init(np.shape(logits)[-1]), logits, labels, **options)[0]


@pytest.fixture(params=[call_cross_entropy, call_uniform_method])
def loss_fn(request):
    return request.param


def test_smooth_labels_with_indices_or_one_hot_gives_known_values():
    expected = np.where(np.arange(10) == 2, 0.91, 0.01)
    assert_allclose(jaxls.smooth_labels(2, 0.1, num_classes=10), expected, rtol=1e-6)
    assert_allclose(jaxls.smooth_labels(np.eye(10)[2]), expected, rtol=1e-6)
    assert jaxls.smooth_labels(np.zeros((4, 5), np.uint8), num_classes=300).shape == (4, 5, 300)


@pytest.mark.parametrize(
    ("logits", "label", "epsilon", "expected"),
    [
        (LOGITS, 0, 0.1, 0.507606),
        (LOGITS, 0, 0.0, 0.407606),
        (LOGITS, [0.7, 0.3, 0], 0.1, 0.777606),
        ([-INF, 0], [0.0, 1.0], 0.0, 0),
        ([1, 0, -INF], 0, 0.1, 0.363262),
        ([1, 0, np.finfo(np.float32).min], 0, 0.1, 0.363262),
        (LOGITS + 1e6, 0, 0.1, 0.507606),
    ],
)
def test_loss_on_small_inputs_gives_known_values_and_finite_gradients(loss_fn, logits, label, epsilon, expected):
    value, gradient = jax.value_and_grad(loss_fn)(np.array(logits, np.float32), np.array(label), epsilon)
    assert_allclose(value, expected, atol=1e-6)
    assert np.isfinite(gradient).all()


def test_loss_with_python_lists_gives_known_value(loss_fn):
    assert_allclose(loss_fn([[2, 1, 0]], [0]), 0.507606, atol=1e-6)


@pytest.mark.parametrize("label", [np.array(2), np.array([0.0, 0, 1])])
def test_loss_with_masked_label_is_infinite(loss_fn, label):
    assert loss_fn(np.array([1, 0, -INF]), label) == INF


def test_loss_with_ignore_index_gives_ignored_rows_zero_gradient(loss_fn):
    logits = np.stack([LOGITS, np.full(3, np.nan)])
    value, gradient = jax.value_and_grad(loss_fn)(logits, np.array([0, -100]), ignore_index=-100)
    assert_allclose(value, 0.507606, atol=1e-6)
    assert gradient[0].all()
    assert_array_equal(gradient[1], 0)


@pytest.mark.parametrize("options", [{"ignore_index": 1}, {"weights": np.zeros(2)}])
def test_loss_with_zero_total_weight_is_zero(loss_fn, options):
    value, gradient = jax.value_and_grad(loss_fn)(TWO_ROWS, np.array([1, 1]), **options)
    assert value == 0
    assert_array_equal(gradient, 0)


def test_loss_over_unequal_shards_or_microbatches_is_the_global_mean(loss_fn):
    logits = np.broadcast_to(LOGITS, (2, 3, 3))
    labels = np.array([[0, -100, -100], [1, 1, 1]])
    device_losses = jax.pmap(lambda *args: loss_fn(*args, ignore_index=-100, axis_name="i"), "i")(logits, labels)
    assert_allclose(device_losses, [1.182606] * 2, atol=1e-6)
    sums = [loss_fn(logits[0, :1], np.array([0]), reduction="sum"), loss_fn(logits[1], labels[1], reduction="sum")]
    assert_allclose(sum(sums) / 4, 1.182606, atol=1e-6)


def test_loss_with_class_weights_has_its_minimum_at_the_smoothed_target(loss_fn):
    labels = np.array([0, 1, 2])
    optimum = jnp.log(jaxls.smooth_labels(labels, 0.1, 3))
    assert_allclose(jax.grad(loss_fn)(optimum, labels, weights=np.array([1.0, 5.0, 20.0])[labels]), 0, atol=1e-6)


@pytest.mark.parametrize("label", [-1, 3, 2**32])
def test_loss_with_concrete_out_of_range_label_raises(loss_fn, label):
    labels = np.array([0, label])
    with pytest.raises(InputError, match=f"label {label} is outside"):
        loss_fn(TWO_ROWS, labels)
    with pytest.raises(InputError, match="outside"):
        jax.jit(lambda logits: loss_fn(logits, labels))(TWO_ROWS)
    with pytest.raises(InputError, match="outside"):
        jaxls.smooth_labels(labels, num_classes=3)


@pytest.mark.parametrize("label", [-1, 3])
def test_loss_with_traced_out_of_range_label_is_nan(loss_fn, label):
    labels = np.array([0, label])
    value, gradient = jax.jit(jax.value_and_grad(loss_fn))(TWO_ROWS, labels)
    assert np.isnan(value)
    assert np.isnan(gradient[1]).all()
    smoothed = jax.jit(lambda labels: jaxls.smooth_labels(labels, num_classes=3))(labels)
    assert_array_equal(np.isnan(smoothed).all(-1), [False, True])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.zeros((2, 1), int), {}, "integer labels of shape"),
        (np.zeros((2, 1)), {}, "float labels of shape"),
        (np.zeros(2), {}, "float labels of shape"),
        (np.eye(3, dtype=int)[:2], {}, "integer labels of shape"),
        (np.zeros(2, bool), {}, "not bool"),
        (np.zeros(2, int), {"weights": np.ones(3)}, r"class_weights\[labels\]"),
        (np.zeros(2, int), {"weights": np.ones((2, 1))}, "one value for each example"),
        (np.zeros(2, int), {"weights": -np.ones(2)}, "negative"),
        (np.zeros(2, int), {"reduction": "average"}, "unknown reduction"),
        (np.zeros(2, int), {"epsilon": 1.5}, "at most 1"),
        (np.eye(3)[:2], {"ignore_index": 0}, "needs integer labels"),
    ],
)
def test_loss_with_invalid_arguments_raises(loss_fn, labels, options, message):
    with pytest.raises(InputError, match=message):
        loss_fn(TWO_ROWS, labels, **options)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_along_any_axis_matches_optax(axis, soft):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (4, 6, 7)).astype(np.float32)
    labels, weights = rng.integers(7, size=(4, 6)), rng.random((4, 6), np.float32)
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 7), 0.2)) * weights
    label_argument = np.moveaxis(np.eye(7)[labels], -1, axis) if soft else labels
    for reduction, reduced in {"none": expected, "sum": expected.sum(), "mean": expected.sum() / weights.sum()}.items():
        actual = call_cross_entropy(
            np.moveaxis(logits, -1, axis), label_argument, 0.2, weights=weights, axis=axis, reduction=reduction
        )
        assert_allclose(actual, reduced, rtol=1e-5)


@pytest.mark.slow
def test_cross_entropy_derivatives_up_to_second_order_match_finite_differences():
    with jax.enable_x64():
        rng = np.random.default_rng(0)
        logits, soft_labels, weights = rng.normal(size=(3, 4)), rng.dirichlet(np.ones(4), 3), rng.random(3) + 0.5
        check_grads(
            jax.jit(lambda *args: call_cross_entropy(*args[:3], weights=args[3])),
            (logits, soft_labels, 0.1, weights),
            order=2,
        )
        check_grads(
            jax.jit(lambda logits, epsilon: call_cross_entropy(logits, np.arange(3), epsilon)), (logits, 0.1), order=2
        )


LABEL_FUNCTIONS = {
    "cross_entropy": jaxls.cross_entropy,
    "method": lambda logits, labels, **keywords: jaxls.hard().loss(
        jaxls.hard().init(np.shape(logits)[-1]), logits, labels, **keywords
    )[0],
    "smooth_labels": lambda logits, labels: jaxls.smooth_labels(labels),
}


@pytest.mark.parametrize("name", LABEL_FUNCTIONS)
def test_float_labels_with_one_class_raise_even_when_traced(name):
    with pytest.raises(InputError, match=r"shape \(4, 1\) have one class"):
        jax.jit(LABEL_FUNCTIONS[name])(np.zeros((4, 1)), np.ones((4, 1)))


@pytest.mark.parametrize("name", LABEL_FUNCTIONS)
@pytest.mark.parametrize("as_array", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("row", "message"),
    [([30.0, 10, 2], "sums to 42"), ([1.5, -0.5, 0], "one is -0.5"), ([0.5, 0.4, 0], "0.9"), ([np.nan, 1, 0], "nan")],
)
def test_float_labels_that_are_not_distributions_raise(name, as_array, row, message):
    labels = as_array([[1.0, 0, 0], row])
    with pytest.raises(InputError, match=message):
        jax.jit(lambda logits: LABEL_FUNCTIONS[name](logits, labels))(np.zeros((2, 3)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_float_labels_rounded_to_half_precision_or_of_weight_zero_are_accepted(dtype):
    logits = 3 * np.random.default_rng(0).normal(size=(200, 1000)).astype(np.float32)
    labels = jax.nn.softmax(jnp.asarray(logits, dtype)).at[0].set(0).at[1].set(-1)
    expected = jaxls.cross_entropy(logits[2:], jax.nn.softmax(logits[2:]))
    actual = jaxls.cross_entropy(logits.T, labels.T, weights=np.arange(200) > 1, axis=0)
    assert_allclose(actual, expected, rtol=0.01)
