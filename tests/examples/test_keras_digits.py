import importlib

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

IMAGES, LABELS = (values[:512] for values in load_digits(return_X_y=True))
IMAGES = IMAGES / 16


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    module = importlib.import_module("examples.keras_digits")
    module.keras.utils.set_random_seed(0)
    return module


def test_train_with_uniform_smoothing_has_the_loss_of_keras(example):
    model, labels = example.train_with_uniform_smoothing(IMAGES, LABELS), np.eye(10)[LABELS]
    weights, logits = np.linspace(0, 3, len(labels)), model(IMAGES)
    keras_loss = example.keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    actual = model.evaluate(IMAGES, labels, sample_weight=weights, batch_size=512, verbose=0)
    assert_allclose(actual, jax.jit(keras_loss)(labels, logits, weights), rtol=1e-5)
    assert (logits.argmax(-1) == LABELS).mean() > 0.9


def test_train_with_ols_learns_soft_labels_that_evaluation_leaves_unchanged(example):
    model = example.train_with_ols(IMAGES, LABELS)
    state = jax.device_get(model.get_method_state())
    assert (np.diagonal(model.method.soft_labels(state)) > 0.4).all()
    model.evaluate(IMAGES, LABELS, batch_size=512, verbose=0)
    chex.assert_trees_all_equal(model.get_method_state(), state)
