"""Muon's direction (Jordan 2024): Nesterov momentum, with each kernel's singular values brought near one.

`optax.contrib.scale_by_muon` multiplies in float32 and transposes each kernel, which costs a CPU a tenth of a step.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

_NEWTON_SCHULZ_STEPS = 3
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


class MuonState(NamedTuple):
    mu: Any  # the moving average of the gradients


def scale_by_muon(momentum: float, dtype: DTypeLike, *, batched: bool = False) -> optax.GradientTransformation:
    """For HWIO kernels. `dtype` is that of the matmuls.

    With `batched`, kernels with equally many filters are zero-padded to one shape and share their matmuls. That suits
    an accelerator, where these small matmuls are bound by launch overhead.
    """

    def update(gradients: Any, state: Any, _: Any = None) -> tuple[Any, MuonState]:
        mu = optax.tree.update_moment(gradients, state.mu, momentum, 1)
        kernels, structure = jax.tree.flatten(optax.tree.update_moment(gradients, mu, momentum, 1))
        groups = defaultdict(list)
        for index, kernel in enumerate(kernels):
            groups[kernel.shape[-1] if batched else index].append(index)
        directions: dict[int, Array] = {}
        for indices in groups.values():
            directions |= dict(zip(indices, _orthogonalize([kernels[index] for index in indices], dtype), strict=True))
        return jax.tree.unflatten(structure, [directions[index] for index in sorted(directions)]), MuonState(mu)

    return optax.GradientTransformation(lambda params: MuonState(optax.tree.zeros_like(params)), update)


def _orthogonalize(kernels: list[Array], dtype: DTypeLike) -> list[Array]:
    """Takes kernels with equally many filters. Rows of zeros stay zero and change no other row."""
    matrices = [(kernel / (jnp.linalg.norm(kernel.ravel()) + 1e-8)).astype(dtype) for kernel in kernels]
    matrices = [matrix.reshape(-1, matrix.shape[-1]) for matrix in matrices]
    row_count = max(map(len, matrices))
    batch = jnp.stack([jnp.pad(matrix, ((0, row_count - len(matrix)), (0, 0))) for matrix in matrices])
    identity = jnp.eye(batch.shape[2], dtype=dtype)[None]
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = jnp.einsum("kia,kib->kab", batch, batch)
        batch @= _LINEAR * identity + _CUBIC * gram + _QUINTIC * (gram @ gram)
    return [
        padded[: len(matrix)].reshape(kernel.shape).astype(kernel.dtype)
        for padded, matrix, kernel in zip(batch, matrices, kernels, strict=True)
    ]
