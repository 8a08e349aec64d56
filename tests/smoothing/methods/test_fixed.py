import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jaxls


def test_uniform_with_exclude_label_smooths_over_the_other_classes():
    method = jaxls.uniform(0.1, exclude_label=True)
    assert_allclose(method.loss(method.init(3), np.float32([2, 1, 0]), 0)[0], 0.557606, atol=1e-6)
    assert_allclose(method.targets(method.init(3), 0, logits=np.array([1, 0, -np.inf])), [0.9, 0.1, 0], atol=1e-6)


def test_disturb_label_on_average_equals_uniform_smoothing():
    method, labels = jaxls.disturb_label(0.4), np.ones(20_000, int)
    state = method.init(4)
    targets = method.targets(state, labels)
    assert set(np.unique(targets)) == {0, 1}
    assert_allclose(targets.mean(0), [0.1, 0.7, 0.1, 0.1], atol=0.01)
    _, next_state = method.loss(state, np.zeros((len(labels), 4)), labels)
    assert (method.targets(next_state, labels) != targets).any()
    key = jax.random.key(1)
    assert_array_equal(method.targets(state, labels, key=key), method.targets(next_state, labels, key=key))


def test_disturb_label_with_masked_classes_samples_the_others_uniformly():
    method, present = jaxls.disturb_label(1), np.isin(np.arange(11), [0, 2, 6, 7, 10])
    logits = np.tile(np.where(present, 0, -np.inf), (5000, 1))
    targets = jax.jit(method.targets)(method.init(11), np.zeros(5000, int), logits=logits)
    assert_array_equal(np.any(targets, 0), present)
    assert_allclose(np.mean(targets, 0), present / 5, atol=0.02)


def test_ordinal_on_a_test_case_of_dlordinal_gives_its_loss():
    method = jaxls.ordinal()
    assert_allclose(jax.jit(method.loss)(method.init(4), np.float32([1.5, 2.5, 5, 2]), 2)[0], 1.484721, rtol=1e-6)
