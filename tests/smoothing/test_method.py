import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import softmax
from numpy.testing import assert_allclose

import jaxls
from jaxls.errors import InputError
from jaxls.smoothing.registry import METHODS, build_method

PROBS = np.array([[0.6, 0.3, 0.1], [0.8, 0.1, 0.1], [0.5, 0.4, 0.1]], np.float32)
LOGITS = np.log(PROBS)


@pytest.mark.parametrize("name", ["ols", "ps_kd", "self_adaptive", "elr"])
def test_loss_with_non_finite_logits_does_not_update_the_state(name):
    method = METHODS[name]()
    state = method.init(3, 3, 1)
    logits = np.array([[np.inf, 0, 0], [np.nan, 0, 0]])
    _, new_state = method.loss(state, logits, np.array([0, 0]), ids=np.array([0, 1]))
    chex.assert_trees_all_equal(new_state, state)


@pytest.mark.parametrize(
    "method", [jaxls.uniform(optax.linear_schedule(0, 0.3, 10)), build_method("uniform,epsilon=0..0.3", total_steps=11)]
)
def test_targets_with_scheduled_option_depend_on_the_step(method):
    state = method.init(3)
    assert_allclose([method.targets(state, 0, step=step)[1] for step in (0, 5, 10, 99)], [0, 0.05, 0.1, 0.1], atol=1e-7)
    with pytest.raises(InputError, match="step="):
        method.targets(state, 0)


def test_extras_with_leading_dimensions_are_flattened_like_the_labels():
    method = jaxls.method(lambda learned, batch: softmax(batch.extras["teacher"] / batch.extras["temperature"]))
    labels, teacher = np.zeros((1, 3), int), LOGITS[None]
    assert_allclose(method.targets(method.init(3), labels, teacher=teacher, temperature=1.0), PROBS[None], rtol=1e-6)


@pytest.mark.parametrize("name", ["mask", "sample_weights", "class_weight", "where"])
@pytest.mark.parametrize("method", [jaxls.hard(), jaxls.ols()], ids=["hard", "ols"])
def test_loss_with_synonym_of_weights_suggests_weights(method, name):
    state, labels, keywords = method.init(3), np.arange(3), {name: np.ones(3)}
    for call in (method.loss, method.terms, jax.jit(method.loss)):
        with pytest.raises(InputError, match=f"{name}= is not an argument of this method; did you mean weights="):
            call(state, LOGITS, labels, **keywords)
    with pytest.raises(InputError, match="did you mean weights="):
        method.targets(state, labels, **keywords)


def test_extras_are_accepted_only_if_a_callback_reads_them():
    method = jaxls.method(
        lambda total, batch: batch.labels,
        init_fn=lambda task: 0.0,
        update_fn=lambda total, batch, targets: total + batch.extras["mask"].sum(),
        loss_fn=lambda total, batch, targets: batch.extras.get("scale", 1) * batch.cross_entropy(targets),
    )
    state, labels, extras = method.init(3), np.arange(3), {"mask": np.ones(3), "scale": 2.0}
    assert method.loss(state, LOGITS, labels, **extras)[1].learned == 3
    assert_allclose(method.targets(state, labels, **extras), np.eye(3))
    with pytest.raises(InputError, match="teacher= is not an argument of this method; it takes ids"):
        method.loss(state, LOGITS, labels, teacher=LOGITS, **extras)


def test_targets_by_default_have_no_gradient():
    method = jaxls.method(lambda learned, batch: batch.probs)
    assert_allclose(jax.grad(lambda logits: method.loss(method.init(3), logits, 0)[0])(LOGITS[0]), 0, atol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxls.ols().init(10**6), r"8,000\.0 GB"),
        (lambda: jaxls.ps_kd().init(21_843, 14_000_000, 90), r"1,223\.2 GB"),
        (lambda: jaxls.label_aware().init(3), "class_counts="),
        (lambda: jaxls.label_aware().init(3, class_counts=[1, 2]), r"class_counts must have shape \(3,\)"),
        (lambda: jaxls.logit_adjustment().init(2, class_counts=[1, -2]), "non-negative"),
        (lambda: jaxls.distillation().loss(jaxls.hard().init(3), LOGITS, np.arange(3)), "teacher_logits="),
        (lambda: jaxls.distillation().targets(jaxls.hard().init(3), 0, teacher_logits=LOGITS), r"shape \(3,\)"),
        (lambda: jaxls.hard().loss(jaxls.hard().init(3), LOGITS, np.arange(3), axis=2), "class axis at axis=2"),
        (lambda: jaxls.ps_kd().init(3, num_epochs=2), "num_examples="),
        (lambda: jaxls.self_adaptive(start_epoch=60).init(3, 3, 8), "never reached"),
        (lambda: jaxls.ps_kd().loss(jaxls.ps_kd().init(3, 3, 3), LOGITS, np.arange(3)), "ids="),
        (lambda: jaxls.ols().loss(jaxls.ols().init(4), LOGITS, np.arange(3)), "num_classes=4"),
        (lambda: jaxls.hard().loss(jaxls.hard().init(3), LOGITS, np.arange(3), weight=1), "weight= is not"),
        (lambda: jaxls.method(lambda *_: jnp.ones(3)).targets(jaxls.hard().init(3), np.arange(3)), "target_fn must"),
    ],
)
def test_method_with_invalid_arguments_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("soft", [False, True])
def test_loss_and_targets_with_axis_match_the_last_axis(soft):
    rng, method = np.random.default_rng(0), jaxls.distillation()
    logits, teacher_logits = rng.normal(size=(2, 3, 3, 3)).astype(np.float32)
    labels = rng.dirichlet(np.ones(3), (3, 3)) if soft else rng.integers(3, size=(3, 3))

    @functools.partial(jax.jit, static_argnums=0)
    def compute_results(axis):
        z, teacher, y = (np.moveaxis(x, -1, axis) if x.ndim == 3 else x for x in (logits, teacher_logits, labels))
        losses, _ = method.loss(method.init(3), z, y, teacher_logits=teacher, axis=axis, reduction="none")
        return losses, jnp.moveaxis(method.targets(method.init(3), y, teacher_logits=teacher, axis=axis), axis, -1)

    chex.assert_trees_all_close(compute_results(1), compute_results(-1), rtol=1e-5)
