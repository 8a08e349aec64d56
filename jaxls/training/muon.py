"""Muon's direction (Jordan 2024): Nesterov momentum, with each kernel's singular values brought near one.

`optax.contrib.scale_by_muon` multiplies in float32 and transposes each kernel, which costs a CPU a tenth of a step.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

_NEWTON_SCHULZ_STEPS = 3
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_MAX_PADDED_FILTERS = 256


class MuonState(NamedTuple):
    mu: Any  # the moving average of the gradients


def scale_by_muon(momentum: float, dtype: DTypeLike, *, batched: bool = False) -> optax.GradientTransformation:
    """For HWIO kernels. `dtype` is that of the matmuls.

    With `batched`, kernels with few or equally many filters are zero-padded to one shape and share their matmuls.
    That suits an accelerator, where these small matmuls are bound by launch overhead.
    """

    def update(gradients: Any, state: Any, _: Any = None) -> tuple[Any, MuonState]:
        mu = optax.tree.update_moment(gradients, state.mu, momentum, 1)
        kernels, structure = jax.tree.flatten(optax.tree.update_moment(gradients, mu, momentum, 1))
        groups = defaultdict(list)
        for index, kernel in enumerate(kernels):
            groups[max(kernel.shape[-1], _MAX_PADDED_FILTERS) if batched else index].append(index)
        directions: dict[int, Array] = {}
        for indices in groups.values():
            directions |= dict(zip(indices, _orthogonalize([kernels[index] for index in indices], dtype), strict=True))
        return jax.tree.unflatten(structure, [directions[index] for index in sorted(directions)]), MuonState(mu)

    return optax.GradientTransformation(lambda params: MuonState(optax.tree.zeros_like(params)), update)


def _orthogonalize(kernels: list[Array], dtype: DTypeLike) -> list[Array]:
    """Pads `kernels` to one shape. Rows and columns of zeros stay zero and change no others."""
    matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in kernels]
    shape = np.max([matrix.shape for matrix in matrices], axis=0)
    batch = jnp.stack([jnp.pad(matrix, [(0, count) for count in shape - matrix.shape]) for matrix in matrices])
    batch = (batch / (jnp.linalg.norm(batch, axis=(1, 2), keepdims=True) + 1e-8)).astype(dtype)
    identity = jnp.eye(batch.shape[2], dtype=dtype)[None]
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = jnp.einsum("kia,kib->kab", batch, batch)
        batch @= _LINEAR * identity + _CUBIC * gram + _QUINTIC * (gram @ gram)
    return [
        padded[: len(matrix), : matrix.shape[1]].reshape(kernel.shape).astype(kernel.dtype)
        for padded, matrix, kernel in zip(batch, matrices, kernels, strict=True)
    ]
