"""Names the methods and models that the Python API takes as objects.

A name holds a hash of the program that the object computes, so a changed object never resumes an earlier run.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from flax import nnx

from jaxls.data.dataset import Dataset
from jaxls.errors import InputError
from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.flax_adapter import FlaxAdapter
from jaxls.models.layers import ComputeConfig, get_eval_graph
from jaxls.smoothing.method import Method, State
from jaxls.training.methods import count_classes
from jaxls.user_code import register_object, wrap_user_errors

# Schedules and state depend on these sizes only through the program, so any fixed values serve.
_BATCH_SIZE, _EPOCH_COUNT = 2, 1000


def register_method(method: Any, dataset: Dataset) -> str:
    """Returns a value of `--smoothing` for `method`, which is valid in this process."""
    if not isinstance(method, Method):
        raise InputError(f"a method must be a spec or a Method, such as jaxls.ols(), not {type(method).__name__}")
    class_counts, ids = count_classes(dataset), np.arange(_BATCH_SIZE)

    def compute_loss(logits: Any, state: State, labels: Any, key: Any, step: Any) -> tuple[Any, State]:
        loss, state = method.loss(state, logits, labels, ids=labels, key=key, step=step)
        return loss, method.end_epoch(state)

    with wrap_user_errors("the method"):
        state = method.init(len(class_counts), _BATCH_SIZE, _EPOCH_COUNT, class_counts)
        arguments = (np.zeros((_BATCH_SIZE, len(class_counts)), np.float32), state, ids, jax.random.key(0), 0)
        digest = _hash_program(jax.value_and_grad(compute_loss, has_aux=True), arguments, state)
    return register_object(f"method_{digest}", lambda: method)


def register_model(model: Any, dataset: Dataset, image_size: int | None) -> str:
    """Returns a value of `--model` for a Flax module or factory. Other processes know only an importable one."""
    module_name, name = getattr(model, "__module__", "__main__"), getattr(model, "__qualname__", "")
    if module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is model:
        return f"{module_name}:{name}"
    if not callable(model):
        raise InputError(f"model must be a name, a Flax module or its factory, not {type(model).__name__}")
    model = nnx.clone(model) if isinstance(model, nnx.Module) else model  # the caller may change theirs later
    shape = dataset.train.input_spec.shape
    sample = jnp.zeros((_BATCH_SIZE, *((image_size, image_size, shape[-1]) if image_size else shape)))
    compute = ComputeConfig(XLA_BACKEND, jnp.float32)
    adapter = FlaxAdapter(register_object("model", model), sample, len(dataset.class_names), 1, compute, 0)
    (graph, variables), eval_graph = nnx.split(adapter), get_eval_graph(adapter)

    def compute_outputs(variables: Any, inputs: Any, keys: Any) -> Any:
        trained = nnx.merge(graph, variables, copy=True)
        return nnx.merge(eval_graph, variables)(inputs), trained(inputs, keys), nnx.state(trained)

    arguments = (variables, sample, jax.random.split(jax.random.key(0), _BATCH_SIZE))
    return register_object(f"model_{_hash_program(compute_outputs, arguments, variables)}", model)


def _hash_program(function: Callable[..., Any], arguments: tuple[Any, ...], initial_arrays: Any) -> str:
    digest = xxhash.xxh3_64(jax.jit(function).lower(*arguments).as_text().encode())
    for leaf in jax.tree.leaves(initial_arrays):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:12]
