import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxls
from jaxls.errors import InputError

PROBS = np.array([[0.6, 0.3, 0.1], [0.8, 0.1, 0.1], [0.5, 0.4, 0.1]], np.float32)
LOGITS = np.log(PROBS)


def test_ps_kd_with_duplicate_ids_stores_the_mean_prediction():
    method = jaxls.ps_kd(alpha=1)
    state = method.end_epoch(method.loss(method.init(3, 5, 2), LOGITS, np.zeros(3, int), ids=np.array([4, 4, 0]))[1])
    assert_allclose(
        method.targets(state, np.zeros(3, int), ids=np.array([4, 0, 1])),
        [[0.7, 0.2, 0.1], PROBS[2], [1, 0, 0]],
        atol=1e-6,
    )


@pytest.mark.parametrize("invalid_id", [-1, 5])
def test_ps_kd_with_out_of_range_id_raises_or_gives_nan_when_traced(invalid_id):
    method, ids = jaxls.ps_kd(), np.array([0, 1, invalid_id])
    with pytest.raises(InputError, match=f"id {invalid_id} is outside"):
        method.loss(method.init(3, 5, 2), LOGITS, np.zeros(3, int), ids=ids)
    assert np.isnan(jax.jit(method.loss)(method.init(3, 5, 2), LOGITS, np.zeros(3, int), ids=ids)[0])


@pytest.mark.parametrize(("num_epochs", "start_epoch"), [(1, 0), (2, 1), (8, 2), (200, 60)])
def test_self_adaptive_by_default_starts_after_30_percent_of_the_epochs(num_epochs, start_epoch):
    method = jaxls.self_adaptive()
    state = method.init(3, 1, num_epochs)
    for epoch in range(start_epoch + 1):
        is_hard = method.targets(state, 0, logits=LOGITS[0], ids=0)[0] == 1
        assert is_hard == (epoch < start_epoch)
        state = method.end_epoch(state)


def test_self_adaptive_with_each_reduction_gives_the_same_mean():
    method = jaxls.self_adaptive(momentum=0.2, start_epoch=0)
    arguments = (method.init(3, 3), LOGITS, np.arange(3))
    mean, total, losses = (
        method.loss(*arguments, ids=np.arange(3), reduction=name)[0] for name in ("mean", "sum", "none")
    )
    assert_allclose([total / 3, losses.mean()], mean, rtol=1e-6)
