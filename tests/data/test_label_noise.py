import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxls.data.label_noise import add_noise

LABELS = np.repeat(np.arange(3, dtype=np.int32), [600, 300, 100])


@pytest.mark.parametrize(("noise_type", "offset_counts"), [("symmetric", [200, 200]), ("pair", [400, 0])])
def test_add_noise_of_either_type_corrupts_the_exact_fraction(noise_type, offset_counts):
    noisy = add_noise(LABELS, 3, noise_type, 0.4, seed=1)
    assert (noisy != LABELS).sum() == 400
    assert_allclose(np.bincount((noisy - LABELS) % 3, minlength=3)[1:], offset_counts, rtol=0.15)
    assert_array_equal(noisy, add_noise(LABELS, 3, noise_type, 0.4, seed=1))
    assert (noisy != add_noise(LABELS, 3, noise_type, 0.4, seed=2)).any()
