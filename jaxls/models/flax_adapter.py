"""Adapts a user's NNX or Linen module to the `Classifier` interface.

In training, the module is vmapped over single examples. Each has its own dropout key, and Flax's batch norm averages
over the example and device axes, so that results do not depend on the device count. The vmap gives each convolution the
whole batch, and the backend may then replace it with a faster kernel.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx
from jax import Array

from jaxls.errors import InputError
from jaxls.models.layers import Classifier, ComputeConfig, ModelOutputs
from jaxls.user_code import find_function, get_signature, wrap_user_errors

_EXAMPLE_AXIS = "examples"
_VARIABLE_TYPES = (nnx.Param, nnx.BatchStat, nnx.Variable)

# (params, batch statistics, other variables), each a pytree of arrays
type _Variables = tuple[Any, Any, Any]
# (variables, images, key, training, batch axis names) -> (logits, batch statistics)
type _ApplyFn = Callable[[_Variables, Array, Array, bool, tuple[str, ...] | None], tuple[Array, Any]]


class FlaxAdapter(Classifier):
    """A classifier that wraps a user's NNX or Linen module.

    Args:
        spec: `module:attribute`, which names a module class, a factory function or a module instance.
        sample: Normalized (N, H, W, C) images or (N, D) vectors, for initialization and shape checks.
        num_classes: The number of logits that the module must return.
        width: The channel multiplier, which is passed to a factory that accepts one.
        compute: The backend, the dtype and the mapped axis.
        seed: The seed of the initial weights.
    """

    def __init__(
        self, spec: str, sample: Array, num_classes: int, width: float, compute: ComputeConfig, seed: int
    ) -> None:
        factory = find_function(spec)
        with wrap_user_errors(spec):
            module = _make_module(factory, num_classes, sample.shape[1:], width, compute, seed)
            is_nnx = isinstance(module, nnx.Module)
            variables, self.apply = _split_nnx_module(module) if is_nnx else _split_linen_module(module, sample, seed)
            if not jax.tree.leaves(variables[0]):
                raise InputError("it has no parameters to train")
            _check_outputs(self.apply, variables, sample, num_classes)
        leaves, self.structures = zip(*map(jax.tree.flatten_with_path, variables), strict=True)
        self.paths = tuple(
            tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in group) for group in leaves
        )
        self.params, self.statistics, self.others = (
            nnx.Dict({path: variable_type(value) for path, (_, value) in zip(paths, group, strict=True)})
            for variable_type, paths, group in zip(_VARIABLE_TYPES, self.paths, leaves, strict=True)
        )
        self.axes = (_EXAMPLE_AXIS, compute.axis_name) if compute.axis_name else (_EXAMPLE_AXIS,)
        self.backend = compute.backend
        self.use_running_average = False

    def compute_outputs(self, images: Array, keys: Array | None = None) -> ModelOutputs:
        """Returns the logits as the features too, because the module does not expose its features."""
        groups = zip(self.structures, self.paths, (self.params, self.statistics, self.others), strict=True)
        variables: Any = tuple(tree.unflatten([group[path][...] for path in paths]) for tree, paths, group in groups)
        optimize = self.backend.optimize_user_function
        if self.use_running_average:
            logits, _ = optimize(lambda: self.apply(variables, images, jax.random.key(0), False, None))()
        else:
            logits, statistics = optimize(lambda: _apply_per_example(self.apply, variables, images, keys, self.axes))()
            for path, values in zip(self.paths[1], jax.tree.leaves(statistics), strict=True):
                self.statistics[path][...] = values[0]
        logits = logits.reshape(len(images), -1).astype(jnp.float32)
        return ModelOutputs(logits, logits)

    def list_legacy_names(self) -> dict[str, str]:
        groups = zip(("params", "statistics", "others"), self.paths, strict=True)
        return {f"{group}.{index}": f"{group}.{path}" for group, paths in groups for index, path in enumerate(paths)}


def _apply_per_example(apply: _ApplyFn, variables: _Variables, images: Array, keys: Any, axes: tuple[str, ...]) -> Any:
    mapped = jax.vmap(lambda image, key: apply(variables, image[None], key, True, axes), axis_name=_EXAMPLE_AXIS)
    return mapped(images, keys)


def _make_module(
    factory: Any, num_classes: int, image_shape: tuple[int, ...], width: float, compute: ComputeConfig, seed: int
) -> Any:
    if isinstance(factory, nnx.Module | linen.Module):
        return factory
    kwargs = {"num_classes": num_classes, "image_shape": image_shape, "dtype": compute.dtype, "rngs": nnx.Rngs(seed)}
    # A `width` with any other default is a channel count, not the `--width` multiplier.
    width_parameter = _get_parameters(factory).get("width")
    if width_parameter and width_parameter.default in (1, width_parameter.empty):
        kwargs["width"] = width
    module = factory(**_filter_kwargs(factory, **kwargs, **_make_mode_flags(True)))
    if not isinstance(module, nnx.Module | linen.Module):
        raise InputError(f"it must return an NNX or Linen module, not {type(module).__name__}")
    return module


def _check_outputs(apply: _ApplyFn, variables: _Variables, sample: Array, num_classes: int) -> None:
    """Traces evaluation and training at construction, so that errors are attributed to the user's module."""
    key = jax.random.key(0)
    logits, _ = jax.eval_shape(lambda: apply(variables, sample, key, False, None))
    shape = getattr(logits, "shape", type(logits).__name__)
    if shape != (len(sample), num_classes):
        raise InputError(f"it must return logits of shape {len(sample), num_classes}, not {shape}")
    logits, _ = jax.eval_shape(
        lambda: _apply_per_example(apply, variables, sample, jax.random.split(key, len(sample)), (_EXAMPLE_AXIS,))
    )
    if getattr(logits, "size", None) != len(sample) * num_classes:
        raise InputError("it must return only the logits in training mode")


def _split_nnx_module(module: nnx.Module) -> tuple[_Variables, _ApplyFn]:
    split: Any = nnx.split(module, nnx.Param, nnx.BatchStat, nnx.RngState, ...)
    graph, params, statistics, rng_state, others = split

    def apply(variables: _Variables, images: Array, key: Array, training: bool, axes: Any) -> tuple[Array, Any]:
        model: Any = nnx.merge(graph, *variables, rng_state, copy=True)
        mode_flags, rngs = _make_mode_flags(training), nnx.Rngs(key)
        model.set_attributes(nnx.BatchNorm, axis_name=axes, raise_if_not_found=False)
        for _, node in nnx.iter_graph(model):
            if isinstance(node, nnx.RngKey):
                node.set_value(jax.random.split(rngs(), node.shape))
            elif isinstance(node, nnx.Module):
                for name in mode_flags.keys() & vars(node).keys():
                    setattr(node, name, mode_flags[name])
        logits = model(images, **_filter_kwargs(model.__call__, **mode_flags, rngs=rngs))
        return logits, nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))

    return (nnx.to_pure_dict(params), nnx.to_pure_dict(statistics), nnx.to_pure_dict(others)), apply


def _split_linen_module(module: linen.Module, sample: Array, seed: int) -> tuple[_Variables, _ApplyFn]:
    def configure_mode(training: bool) -> tuple[linen.Module, dict[str, Any]]:
        mode_flags = _make_mode_flags(training)
        return module.clone(**_filter_kwargs(type(module), **mode_flags)), _filter_kwargs(module.__call__, **mode_flags)

    def apply(variables: _Variables, images: Array, key: Array, training: bool, axes: Any) -> Any:
        def set_axis_name(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, linen.BatchNorm):
                object.__setattr__(context.module, "axis_name", axes)
            return call(*args, **kwargs)

        params, statistics, others = variables
        collections = {"params": params, "batch_stats": statistics, **others}
        model, mode_flags = configure_mode(training)
        if not training:
            try:
                return model.apply(collections, images, **mode_flags), statistics
            except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
                raise InputError("its dropout or batch norm is active in evaluation; add a `train` argument") from error
        with linen.intercept_methods(set_axis_name):
            logits, updates = model.apply(collections, images, rngs=key, mutable=["batch_stats"], **mode_flags)
        return logits, updates.get("batch_stats", {})

    model, mode_flags = configure_mode(False)
    others = dict(jax.jit(lambda key: model.init(key, sample, **mode_flags))(jax.random.key(seed)))
    return (others.pop("params", {}), others.pop("batch_stats", {}), others), apply


def _make_mode_flags(training: bool) -> dict[str, bool]:
    """Returns the conventional names of the training-mode flag, each with its value for `training`."""
    return dict.fromkeys(("train", "training", "is_training"), training) | dict.fromkeys(
        ("deterministic", "use_running_average"), not training
    )


def _filter_kwargs(function: Callable[..., Any], **kwargs: Any) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name in _get_parameters(function)}


def _get_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Omits the keywords that a partial binds. Reads a class's `__init__`, whose signature NNX's metaclass hides."""
    if isinstance(function, functools.partial):
        return {name: value for name, value in _get_parameters(function.func).items() if name not in function.keywords}
    return get_signature(function.__init__ if inspect.isclass(function) else function).parameters
