"""Serializes a model with `jax.export`, as a function from a batch of inputs to calibrated probabilities."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxls.inference.stored_model import StoredModel
from jaxls.models.layers import get_eval_graph

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def serialize_model(stored: StoredModel) -> bytes:
    """Returns a function of uint8 (N, H, W, C) images or float32 (N, D) vectors, for any N, with its weights."""
    graph, variables = get_eval_graph(stored.model), jax.tree.map(jnp.asarray, stored.variables)
    # The stored images may be grayscale where the model takes three channels.
    shape = (*stored.description.input_shape[:-1], stored.description.stored_shape[-1])

    def compute_probabilities(example: Array) -> Array:
        """Takes one example, because a module that calls `len` on its input cannot take a symbolic batch size."""
        logits = variables.merge(graph)(variables.normalization.apply(example[None]))
        return jax.nn.softmax(logits[0] / stored.temperature)

    inputs = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("N"), *shape), "float32" if len(shape) == 1 else "uint8")
    exported = jax.export.export(jax.jit(jax.vmap(compute_probabilities)), platforms=_PLATFORMS)(inputs)
    return bytes(exported.serialize())
