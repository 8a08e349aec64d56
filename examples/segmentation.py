"""Trains a segmentation model with OLS, which treats each pixel as an example and skips the unlabeled ones."""

import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxls

UNLABELED = 255
COLORS = np.float32([[-1, -1, 1], [1, 0, -1], [1, 1, -1]])  # classes 1 and 2 look alike
ols = jaxls.ols(alpha=0.5)


def sample_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns (8, 16, 16, 3) noisy images of colored squares, and (8, 16, 16) labels, of which a fifth are missing."""
    labels = rng.integers(len(COLORS), size=(8, 2, 2)).repeat(8, 1).repeat(8, 2)
    images = COLORS[labels] + rng.standard_normal((*labels.shape, 3), np.float32)
    return images, np.where(rng.random(labels.shape) < 0.2, UNLABELED, labels)


@nnx.jit
def train_step(
    model: nnx.Conv, optimizer: nnx.Optimizer, state: jaxls.State, images: Array, labels: Array
) -> jaxls.State:
    def compute_loss(model: nnx.Conv) -> tuple[Array, jaxls.State]:
        return ols.loss(state, model(images), labels, ignore_index=UNLABELED)  # axis=1 for channels-first logits

    gradients, state = nnx.grad(compute_loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return state


def train_model(epoch_count: int = 5, steps_per_epoch: int = 10) -> Array:
    """Returns the learned soft labels, with one row per class."""
    rng, model = np.random.default_rng(0), nnx.Conv(3, len(COLORS), (3, 3), rngs=nnx.Rngs(0))
    optimizer, state = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param), ols.init(len(COLORS))
    for _ in range(epoch_count):
        for _ in range(steps_per_epoch):
            state = train_step(model, optimizer, state, *sample_batch(rng))
        state = ols.end_epoch(state)
    return ols.soft_labels(state)


if __name__ == "__main__":
    print(np.asarray(train_model()).round(2))
