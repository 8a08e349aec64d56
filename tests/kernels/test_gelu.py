import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from jaxls.kernels.gelu import select_gelu


@pytest.mark.parametrize(
    ("dtype", "value_tolerance", "derivative_tolerance"), [(jnp.float32, 1e-6, 1e-6), (jnp.bfloat16, 1e-4, 1e-3)]
)
def test_gelu_for_each_dtype_matches_scipy_in_value_and_derivative(dtype, value_tolerance, derivative_tolerance):
    inputs = np.append(np.linspace(-6, 6, 1201), [-1e3, 1e3]).astype(np.float32)
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(select_gelu(dtype))))(inputs)
    assert (np.abs(values - inputs * norm.cdf(inputs)) <= value_tolerance * np.abs(inputs)).all()
    assert (np.abs(derivatives - norm.cdf(inputs) - inputs * norm.pdf(inputs)) <= derivative_tolerance).all()
