import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxls.evaluation.attacks import AttackConfig, fgsm, pgd

IMAGES = np.array([[0.0, 0.5, 0.98, 0.3]])
CONFIG = AttackConfig(epsilon=8 / 255, steps=20, step_size=2 / 255)


@pytest.mark.parametrize("attack", [fgsm, pgd])
def test_attack_on_a_linear_loss_reaches_a_corner_of_the_box(attack):
    attacked = attack(lambda images: np.array([[-1.0, 3, 0.1, -2]]), IMAGES, CONFIG, np.random.default_rng(0))
    assert_allclose(attacked, [[0, 0.5 + 8 / 255, 1, 0.3 - 8 / 255]])


def test_pgd_with_a_maximum_inside_the_box_finds_it_and_fgsm_overshoots():
    peak = IMAGES + 1 / 255

    def compute_distance(attack):
        return np.abs(attack(lambda images: peak - images, IMAGES, CONFIG, np.random.default_rng(0)) - peak).max()

    assert compute_distance(pgd) <= 2 / 255
    assert compute_distance(fgsm) == pytest.approx(7 / 255)
