"""Trains Keras 3 models on the JAX backend: with uniform smoothing as a loss, and with OLS as a model's state."""

import os

os.environ["KERAS_BACKEND"] = "jax"

from typing import Any

import jax
import keras
from jax import Array
from sklearn.datasets import load_digits

import jaxls

NUM_CLASSES = 10


def compute_smoothed_losses(labels: Array, logits: Array) -> Array:
    """Equals `CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)`. Keras weights and averages it."""
    return jaxls.cross_entropy(logits, labels, 0.1, reduction="none")


class SmoothedModel(keras.Model):
    """Trains `network` with a stateful method. The state is in non-trainable weights, so Keras saves it too."""

    def __init__(self, network: keras.Layer, method: jaxls.Method) -> None:
        super().__init__()
        self.network, self.method = network, method
        leaves, self.state_structure = jax.tree.flatten(method.init(NUM_CLASSES))
        self.state_weights = [self.add_weight(leaf.shape, "zeros", leaf.dtype.name, trainable=False) for leaf in leaves]
        self.set_method_state(leaves)

    def get_method_state(self) -> jaxls.State:
        return jax.tree.unflatten(self.state_structure, [weight.value for weight in self.state_weights])

    def set_method_state(self, state: Any) -> None:
        for weight, leaf in zip(self.state_weights, jax.tree.leaves(state), strict=True):
            weight.assign(leaf)

    def call(self, inputs: Array, training: bool = False) -> Array:
        return self.network(inputs, training=training)

    def compute_loss(
        self, x: Array, y: Array, y_pred: Array, sample_weight: Array | None = None, training: bool = True
    ) -> Array:
        if not training:  # held-out data must not update the state
            return jaxls.cross_entropy(y_pred, y, weights=sample_weight)
        loss, state = self.method.loss(self.get_method_state(), y_pred, y, weights=sample_weight)
        self.set_method_state(state)
        return loss + sum(self.losses)


class EndEpochCallback(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.set_method_state(self.model.method.end_epoch(self.model.get_method_state()))


def train_with_uniform_smoothing(images: Array, labels: Array) -> keras.Model:
    model = keras.Sequential([keras.layers.Dense(NUM_CLASSES)])
    model.compile(keras.optimizers.Adam(0.03), compute_smoothed_losses)
    model.fit(images, keras.utils.to_categorical(labels, NUM_CLASSES), batch_size=128, epochs=8, verbose=0)
    return model


def train_with_ols(images: Array, labels: Array) -> SmoothedModel:
    model = SmoothedModel(keras.layers.Dense(NUM_CLASSES), jaxls.ols())
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(images, labels, batch_size=128, epochs=8, callbacks=[EndEpochCallback()], verbose=0)
    return model


if __name__ == "__main__":
    pixels, digits = load_digits(return_X_y=True)
    for train_model in (train_with_uniform_smoothing, train_with_ols):
        logits = train_model(pixels[:1536] / 16, digits[:1536])(pixels[1536:] / 16)
        print(f"{train_model.__name__}: {(logits.argmax(-1) == digits[1536:]).mean():.1%} held-out accuracy")
