"""Supports meshes with explicit axes, by letting the compiler partition the library's operations.

Under explicit axes, each gather, scatter and reshape needs an output sharding, in a user's callbacks too. With
automatic axes inside a call, only the call's results need one.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxls.smoothing.examples import is_integer_array


def call_with_auto_axes[T](function: Callable[..., T], out_specs: Any, *arguments: Any) -> T:
    """Returns `function(*arguments)`, during which the explicit mesh axes of `arguments` are automatic.

    Args:
        function: A function whose closure holds no array that is on an explicit mesh.
        out_specs: The `PartitionSpec`s of the result on that mesh, as a pytree prefix.
        *arguments: Pytrees. Leaves that are not on an explicit mesh, such as Python values, are passed unchanged.
    """
    leaves, structure = jax.tree.flatten(arguments)
    mesh_leaves = {index: leaf for index, leaf in enumerate(leaves) if _get_explicit_mesh(leaf)}
    if not mesh_leaves:
        return function(*arguments)
    mesh = jax.typeof(next(iter(mesh_leaves.values()))).sharding.mesh

    def call_function(auto_leaves: dict[int, Array]) -> T:
        new_leaves = [auto_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, new_leaves))

    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)
    return jax.sharding.auto_axes(call_function, axes=mesh.explicit_axes, out_sharding=shardings)(mesh_leaves)


def replicate_on_context_mesh(value: Any) -> Any:
    """Makes a `value` from a closure usable inside `call_with_auto_axes`."""
    return jax.reshard(value, PartitionSpec()) if _get_explicit_mesh(value) else value


def get_spec(value: Any) -> PartitionSpec:
    """Returns the explicit mesh axes of each dimension of `value`, which is empty unless it is on such a mesh."""
    return jax.typeof(value).sharding.spec if _get_explicit_mesh(value) else PartitionSpec()


def get_example_spec(logits: Any, labels: Any, axis: int = -1) -> PartitionSpec:
    """Returns the spec of per-example results: that of `logits` without `axis`, or else that of `labels`."""
    partitions = list(get_target_spec(logits, labels, axis))
    if -len(partitions) <= axis < len(partitions):
        del partitions[axis]
    return PartitionSpec(*partitions)


def get_target_spec(logits: Any, labels: Any, axis: int = -1) -> PartitionSpec:
    """Returns the spec of results with a class `axis`: that of `logits`, or else that of `labels`."""
    if any(get_spec(logits)):
        return get_spec(logits)
    partitions = list(get_spec(labels))
    if partitions and is_integer_array(labels):
        partitions.insert(axis % (len(partitions) + 1), None)
    return PartitionSpec(*partitions)


def _get_explicit_mesh(value: Any) -> AbstractMesh | None:
    mesh = jax.typeof(value).sharding.mesh if isinstance(value, Array) else None
    return mesh if mesh is not None and mesh.explicit_axes else None
