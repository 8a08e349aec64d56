"""Muon's direction (Jordan 2024): Nesterov momentum, with each kernel's singular values brought near one.

`optax.contrib.scale_by_muon` transposes each kernel and multiplies it in every iteration, which is slow on a CPU.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

_NEWTON_SCHULZ_STEPS = 3
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_MAX_PADDED_FILTERS = 256


class MuonState(NamedTuple):
    mu: Any  # the moving average of the gradients


def scale_by_muon(momentum: float, *, batched: bool = False) -> optax.GradientTransformation:
    """For HWIO kernels.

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
            directions |= dict(zip(indices, _orthogonalize([kernels[index] for index in indices]), strict=True))
        return jax.tree.unflatten(structure, [directions[index] for index in sorted(directions)]), MuonState(mu)

    return optax.GradientTransformation(lambda params: MuonState(optax.tree.zeros_like(params)), update)


def _orthogonalize(kernels: list[Array]) -> list[Array]:
    """Pads `kernels` to one shape. Rows and columns of zeros stay zero and change no others.

    A Newton-Schulz step multiplies X by a polynomial P of its Gram matrix G, which then becomes PGP. So the steps
    need only G, which is smaller than X, and X is multiplied once by the product of their polynomials.
    """
    matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in kernels]
    shape = np.max([matrix.shape for matrix in matrices], axis=0)
    batch = jnp.stack([jnp.pad(matrix, [(0, count) for count in shape - matrix.shape]) for matrix in matrices])
    identity = np.eye(shape[1], dtype=np.float32)[None]

    def evaluate_polynomial(gram: Array) -> Array:
        return _QUINTIC * (gram @ gram) + _CUBIC * gram + _LINEAR * identity

    with jax.default_matmul_precision("high"):  # the steps amplify the rounding errors of G
        gram = jnp.einsum("kia,kib->kab", batch, batch)
        norms = jnp.sqrt((gram * identity).sum((1, 2), keepdims=True)) + 1e-8
        gram /= norms**2
        product = evaluate_polynomial(gram)
        for _ in range(_NEWTON_SCHULZ_STEPS - 1):
            product @= evaluate_polynomial(product @ gram @ product)
        batch @= product / norms
    return [
        padded[: len(matrix), : matrix.shape[1]].reshape(kernel.shape).astype(kernel.dtype)
        for padded, matrix, kernel in zip(batch, matrices, kernels, strict=True)
    ]
