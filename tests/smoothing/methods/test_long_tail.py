import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxls

LOGITS, LABELS = np.float32([[2, 1, 0], [0, 3, 1]]), np.array([0, 2])


def compute_loss(method, class_counts):
    return jax.jit(lambda: method.loss(method.init(3, class_counts=class_counts), LOGITS, LABELS)[0])()


@pytest.mark.parametrize(("method", "epsilon"), [(jaxls.label_aware(0.4, 0.2), 0.2), (jaxls.logit_adjustment(), 0)])
def test_loss_with_equal_class_counts_is_uniform_smoothing(method, epsilon):
    assert_allclose(compute_loss(method, [7, 7, 7]), compute_loss(jaxls.uniform(epsilon), None), rtol=1e-6)


def test_logit_adjustment_with_label_of_an_empty_class_is_finite():
    assert np.isfinite(compute_loss(jaxls.logit_adjustment(), [7, 7, 0]))
