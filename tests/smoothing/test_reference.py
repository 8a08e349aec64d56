"""Compares each method with stored outputs of its authors' code, and with its formula at other sizes and options."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient
from jax.nn import log_softmax, one_hot, relu, softmax
from numpy.testing import assert_allclose

import jaxls

CASES = [
    case
    for name in ("methods.json", "methods_extra.json")
    for case in json.loads((Path(__file__).parents[1] / "fixtures" / name).read_text())["cases"]
]


def make_grad_fn(method):
    def compute_loss(logits, state, labels, ids, **extras):
        return method.loss(state, logits, labels, ids=ids, **extras)

    return jax.jit(jax.value_and_grad(compute_loss, has_aux=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["method"])
@pytest.mark.parametrize("one_hot_labels", [False, True])
def test_method_on_stored_inputs_matches_the_authors_code(case, one_hot_labels):
    method = getattr(jaxls, case["method"])(**case["options"])
    state = method.init(case["num_classes"], case["num_examples"], len(case["epochs"]), case.get("class_counts"))
    grad_fn = make_grad_fn(method)
    for epoch, batches in enumerate(case["epochs"]):
        for batch in batches:
            labels = np.eye(case["num_classes"])[batch["labels"]] if one_hot_labels else np.array(batch["labels"])
            extras = {name: np.array(batch[name]) for name in batch.keys() & {"teacher_logits"}}
            (loss, state), gradient = grad_fn(
                np.array(batch["logits"]), state, labels, np.array(batch["ids"]), **extras
            )
            assert_allclose(gradient, batch["grad"], atol=2e-6, rtol=1e-5)
            if batch["loss"] is not None:
                assert_allclose(loss, batch["loss"], rtol=1e-5)
        state = method.end_epoch(state)
        if "matrices" in case:
            assert_allclose(method.soft_labels(state), case["matrices"][epoch], atol=1e-6)


# The formulas use the notation of docs/methods.md, for one example with logits z and class index y.
K = 13


def ce(z, target):
    return -target @ log_softmax(z)


def kl(target, log_probs):
    return target @ (jnp.log(target) - log_probs)


def to_one_hot(y):
    return one_hot(y, K, dtype=float)


def other_classes(y):
    return jnp.delete(jnp.arange(K), y, assume_unique_indices=True)


def tf_kd(z, y):
    teacher = softmax(jnp.where(to_one_hot(y) == 1, 0.99, 0.01 / (K - 1)) / 3)
    return 0.7 * ce(z, to_one_hot(y)) + 0.3 * 7 * kl(teacher, log_softmax(z)) / K


def symmetric_ce(z, y):
    target = jnp.maximum(to_one_hot(y), 1e-4)
    return 6 * ce(z, target) - 0.1 * softmax(z) @ jnp.log(target)


def label_relaxation(z, y):
    p = softmax(z)
    target = stop_gradient(jnp.where(to_one_hot(y) == 1, 0.6, 0.4 * p / (1 - p[y])))
    return jnp.where(p[y] >= 0.6, 0, kl(target, log_softmax(z)))


def acls(z, y):
    neg_term = (relu(stop_gradient(z.max()) - z[other_classes(z.argmax())] - 2) ** 2).mean()
    return ce(z, to_one_hot(y)) + 0.2 * (0.5 * relu(z.max() - 2) ** 2 + 0.3 * neg_term)


def zipf(z, y):
    inverse_ranks = (1 / (1 + (z[None] > z[:, None]).sum(1, dtype=float)))[other_classes(y)]
    return ce(z, to_one_hot(y)) + 0.7 * kl(inverse_ranks / inverse_ranks.sum(), log_softmax(z[other_classes(y)]))


def label_aware(z, y):
    epsilon = 0.2 + 0.3 * jnp.sin(np.pi / 2 * to_one_hot(y) @ (COUNTS - COUNTS.min()) / float(np.ptp(COUNTS)))
    return ce(z, (1 - epsilon) * to_one_hot(y) + epsilon / K)


COUNTS = np.arange(2.0, K + 2) ** 2
PRIOR = np.random.default_rng(0).dirichlet(np.ones(K), K)
FORMULAS = {
    "hard": (jaxls.hard(), lambda z, y: ce(z, to_one_hot(y))),
    "negative": (jaxls.uniform(-3), lambda z, y: ce(z, 4 * to_one_hot(y) - 3 / K)),
    "exclude_label": (jaxls.uniform(0.3, True), lambda z, y: ce(z, jnp.where(to_one_hot(y) == 1, 0.7, 0.3 / (K - 1)))),
    "prior_vector": (jaxls.prior(5 * PRIOR[0], 0.3), lambda z, y: ce(z, 0.7 * to_one_hot(y) + 0.3 * PRIOR[0])),
    "prior_matrix": (jaxls.prior(PRIOR, 0.3), lambda z, y: ce(z, 0.7 * to_one_hot(y) + 0.3 * to_one_hot(y) @ PRIOR)),
    "bootstrap_soft": (jaxls.bootstrap_soft(0.6), lambda z, y: 0.6 * ce(z, to_one_hot(y)) + 0.4 * ce(z, softmax(z))),
    "bootstrap_hard": (
        jaxls.bootstrap_hard(0.6),
        lambda z, y: ce(z, 0.6 * to_one_hot(y) + 0.4 * to_one_hot(z.argmax())),
    ),
    "symmetric_ce": (jaxls.symmetric_ce(6, 0.1), symmetric_ce),
    "generalized_ce": (jaxls.generalized_ce(0.3), lambda z, y: (1 - softmax(z)[y] ** 0.3) / 0.3),
    "tf_kd": (jaxls.tf_kd(0.3, 3, 7), tf_kd),
    "maxsup": (jaxls.maxsup(0.4), lambda z, y: ce(z, to_one_hot(y)) + 0.4 * (z.max() - z.mean())),
    "mbls": (jaxls.mbls(0.4, 2), lambda z, y: ce(z, to_one_hot(y)) + 0.4 * relu(z.max() - z - 2).mean()),
    "focal": (jaxls.focal(0.5), lambda z, y: (1 - softmax(z)[y]) ** 0.5 * ce(z, to_one_hot(y))),
    "confidence_penalty": (jaxls.confidence_penalty(0.4), lambda z, y: ce(z, to_one_hot(y)) - 0.4 * ce(z, softmax(z))),
    "label_relaxation": (jaxls.label_relaxation(0.4), label_relaxation),
    "acls": (jaxls.acls(0.5, 0.3, 0.2, 2), acls),
    "zipf": (jaxls.zipf(0.7), zipf),
    "label_aware": (jaxls.label_aware(0.5, 0.2), label_aware),
    "logit_adjustment": (jaxls.logit_adjustment(0.5), lambda z, y: ce(z + 0.5 * np.log(COUNTS), to_one_hot(y))),
    "ordinal": (jaxls.ordinal(2), lambda z, y: ce(z, softmax(-jnp.abs(jnp.arange(K) - y).astype(float) / 2))),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_method_with_hard_mixed_or_soft_labels_matches_its_formula(name):
    """A soft label's loss is the expectation of the formula over that label."""
    method, formula = FORMULAS[name]
    rng = np.random.default_rng(1)
    logits, classes = rng.normal(0, 3, (24, K)), rng.integers(K, size=24)
    logits[np.arange(12), classes[:12]] += 6
    mixed = 0.7 * np.eye(K)[classes] + 0.3 * np.eye(K)[np.roll(classes, 1)]
    with jax.enable_x64():
        compute_class_losses = jax.vmap(jax.vmap(formula, (None, 0)), (0, None))
        reference_fn = jax.jit(
            jax.value_and_grad(lambda z, labels: (labels * compute_class_losses(z, jnp.arange(K))).sum(1).mean())
        )
        grad_fn, state = make_grad_fn(method), method.init(K, class_counts=COUNTS)
        for labels in (classes, mixed, rng.dirichlet(np.ones(K), 24)):
            (loss, _), gradient = grad_fn(logits, state, labels, None)
            expected = reference_fn(logits, labels if labels.ndim == 2 else np.eye(K)[labels])
            assert_allclose(loss, expected[0], rtol=1e-6)
            assert_allclose(gradient, expected[1], atol=1e-7)


@pytest.mark.parametrize("name", ["label_relaxation", "maxsup", "tf_kd", "prior_matrix"])
def test_gradient_with_soft_labels_is_proportional_to_probs_minus_targets(name):
    method, _ = FORMULAS[name]
    rng = np.random.default_rng(2)
    logits, labels = rng.normal(0, 3, (8, K)).astype(np.float32), rng.dirichlet(np.full(K, 0.1), 8)
    state = method.init(K)
    _, gradient = make_grad_fn(method)(logits, state, labels, None)
    residual = softmax(logits) - method.targets(state, labels, logits=logits)
    assert_allclose(gradient / np.abs(gradient).max(), residual / np.abs(residual).max(), atol=1e-4)
