import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxls.data.mixing import mix_images

KEYS = jax.random.split(jax.random.key(0), 1000)


@pytest.mark.parametrize(("mixup", "cutmix", "cutmix_fraction"), [(1, 0, 0), (0, 1, 1), (1, 1, 0.5)])
def test_mix_images_with_either_method_returns_the_partner_weight(mixup, cutmix, cutmix_fraction):
    black, white = np.zeros((8, 10, 1), np.float32), np.ones((8, 10, 1), np.float32)
    images, weights = jax.jit(jax.vmap(functools.partial(mix_images, black, white, mixup=mixup, cutmix=cutmix)))(KEYS)
    assert_allclose(images.mean((1, 2, 3)), weights, atol=1e-6)
    assert weights.std() > 0.15
    assert_allclose(np.isin(images, (0, 1)).all((1, 2, 3)).mean(), cutmix_fraction, atol=0.06)
