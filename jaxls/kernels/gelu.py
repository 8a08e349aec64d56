"""GELU (Hendrycks and Gimpel 2016), x·Φ(x), computed to the precision of the activation dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.polynomial import Chebyshev, Polynomial

from jaxls.kernels.affine import Activation

# For |x| above this bound, Φ(x) is within 1e-4 of 0 or 1.
_CLIP_BOUND = 4


def select_gelu(dtype: DTypeLike) -> Activation:
    """Returns a float32 GELU whose accuracy is sufficient for activations stored in `dtype`."""
    return _polynomial_gelu if dtype == jnp.bfloat16 else _exact_gelu


def _exact_gelu(values: Array) -> Array:
    """Uses erf; `jax.nn.gelu` uses erfc, which takes over twice as long on a CPU."""
    return 0.5 * values * (1 + lax.erf(values / math.sqrt(2)))


@jax.custom_jvp
def _polynomial_gelu(values: Array) -> Array:
    """Approximates Φ to 1e-4 and the derivative to 1e-3. Avoiding erf and exp halves the backward pass's time."""
    return values * _approximate(_normal_cdf, values)


_polynomial_gelu.defjvps(lambda tangent, _, values: tangent * _approximate(_gelu_derivative, values))


def _normal_cdf(value: float) -> float:
    return (1 + math.erf(value / math.sqrt(2))) / 2


def _gelu_derivative(value: float) -> float:
    return _normal_cdf(value) + value * math.exp(-(value**2) / 2) / math.sqrt(2 * math.pi)


def _approximate(function: Callable[[float], float], values: Array) -> Array:
    """Evaluates `function`, which must be ½ plus an odd function, as ½ + x·P(x²)."""
    values = jnp.clip(values, -_CLIP_BOUND, _CLIP_BOUND)
    squares = values * values
    return 0.5 + values * functools.reduce(lambda total, term: total * squares + term, _fit_coefficients(function))


@functools.cache
def _fit_coefficients(function: Callable[[float], float]) -> list[Any]:
    """Returns the coefficients of P, highest degree first."""
    even_part = np.vectorize(lambda square: (function(square**0.5) - 0.5) / square**0.5)
    return Chebyshev.interpolate(even_part, 8, (0, _CLIP_BOUND**2)).convert(kind=Polynomial).coef[::-1].tolist()
