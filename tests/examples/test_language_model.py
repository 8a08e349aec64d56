import numpy as np
import pytest

from examples import language_model


@pytest.mark.slow
def test_train_model_on_a_mesh_approaches_the_entropy_of_the_smoothed_label():
    targets = np.full(256, 0.1 / 256) + 0.9 * np.eye(256)[0]
    entropy = -targets @ np.log(targets)
    losses = language_model.train_model()
    assert np.isclose(losses[0], np.log(256), atol=0.01)
    assert entropy < losses[-1] < entropy + 0.2
