"""Both losses compile for a GPU at a language model's sizes, with their gradients, and allocate little."""

import jax
import jax.numpy as jnp
import pytest

import jaxls
from benchmarks.gpu_target import compile_program, get_gpu_devices

pytestmark = pytest.mark.gpu

ROW_COUNT, HIDDEN_SIZE, NUM_CLASSES = 16_384, 2048, 128_256


def compile_with_gradients(loss_fn, dtype, *shapes):
    """`loss_fn` takes an array of each of `shapes`, the labels and the smoothing."""
    sharding = jax.sharding.make_single_device_sharding(get_gpu_devices()[0])
    inputs = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    labels = jax.ShapeDtypeStruct((ROW_COUNT,), jnp.int32, sharding=sharding)
    grad_fn = jax.value_and_grad(lambda inputs, labels: loss_fn(*inputs, labels, 0.1))
    program = compile_program(loss_fn.__name__, jax.jit(grad_fn), inputs, labels)
    print(f"{program.peak_bytes / 1e9:.2f} GB")
    return program


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_cross_entropy_allocates_only_the_gradient(dtype):
    program = compile_with_gradients(jaxls.cross_entropy, dtype, (ROW_COUNT, NUM_CLASSES))
    gradient_bytes = ROW_COUNT * NUM_CLASSES * jnp.dtype(dtype).itemsize
    assert gradient_bytes <= program.peak_bytes < 1.1 * gradient_bytes


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_linear_cross_entropy_allocates_less_than_the_logits(dtype):
    shapes = (ROW_COUNT, HIDDEN_SIZE), (HIDDEN_SIZE, NUM_CLASSES)
    program = compile_with_gradients(jaxls.linear_cross_entropy, dtype, *shapes)
    row_bytes = NUM_CLASSES * jnp.dtype(dtype).itemsize
    assert HIDDEN_SIZE * row_bytes <= program.peak_bytes < ROW_COUNT * row_bytes
