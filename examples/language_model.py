"""Trains a small NNX language model with label smoothing, on a mesh that shards the batch and the vocabulary."""

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array, P

import jaxls

VOCABULARY_SIZE, WIDTH, PADDING = 256, 32, 0
TEXT = """A smoothed label keeps most of its mass on the true token.
The rest is spread over the vocabulary.
No logit then has to grow without bound.
Lines of unequal length are padded."""


class LanguageModel(nnx.Module):
    """One causal attention layer over bytes. It returns hidden states, and leaves its output layer to the loss."""

    def __init__(self, length: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Param(rngs.normal((VOCABULARY_SIZE, WIDTH)))
        self.positions = nnx.Param(rngs.normal((1, length, WIDTH)))
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.output_kernel = nnx.Param(jax.numpy.zeros((WIDTH, VOCABULARY_SIZE), out_sharding=P(None, "model")))

    def __call__(self, tokens: Array) -> Array:
        hidden = self.tokens[...].at[tokens].get(out_sharding=P("data")) + self.positions[...]
        return hidden + self.attention(hidden, mask=nnx.make_causal_mask(tokens))


@nnx.jit
def train_step(model: LanguageModel, optimizer: nnx.Optimizer, tokens: Array) -> Array:
    def compute_loss(model: LanguageModel) -> Array:
        hidden, kernel = model(tokens[:, :-1]), model.output_kernel[...]
        return jaxls.linear_cross_entropy(hidden, kernel, tokens[:, 1:], 0.1, ignore_index=PADDING, z_loss=1e-4)

    loss, gradients = nnx.value_and_grad(compute_loss)(model)
    optimizer.update(model, gradients)
    return loss


def train_model(step_count: int = 100) -> list[float]:
    """Returns the loss of each step."""
    model_axis_size = 2 - jax.device_count() % 2
    data_axis_size = jax.device_count() // model_axis_size
    lines = np.array(TEXT.encode().splitlines() * data_axis_size)  # NumPy pads them with zeros
    with jax.set_mesh(jax.make_mesh((data_axis_size, model_axis_size), ("data", "model"))):
        tokens = jax.device_put(lines.view(np.uint8).reshape(len(lines), -1), P("data"))
        model = nnx.jit(lambda: LanguageModel(tokens.shape[1] - 1, nnx.Rngs(0)))()
        optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
        return [float(train_step(model, optimizer, tokens)) for _ in range(step_count)]


if __name__ == "__main__":
    losses = train_model()
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
