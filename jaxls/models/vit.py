"""Vision transformers: ViT (Dosovitskiy 2021), DeiT, and DINOv2 (Oquab 2024) with or without registers."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxls.errors import InputError
from jaxls.kernels.gelu import select_gelu
from jaxls.models.interpolation import resize_grid
from jaxls.models.layers import Classifier, ComputeConfig, Head, to_device_array


class VitArchitecture(NamedTuple):
    """The sizes and variants of a vision transformer. Field names are stored keys."""

    source: str  # timm's architecture name, or the `model_type` of Transformers
    patch_size: int
    grid_size: int  # the number of position embeddings along each side
    hidden_size: int
    mlp_size: int  # the input size of a block's last layer
    depth: int
    head_count: int
    register_count: int
    epsilon: float  # of layer norm
    has_layer_scale: bool
    has_gated_mlp: bool  # SwiGLU instead of GELU
    has_class_position: bool  # whether the source's position embeddings start with one for the class token
    antialias: bool  # whether the source antialiases position embeddings when it resizes them

    def list_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each parameter except the head's, by path."""
        size, expanded_size = self.hidden_size, self.mlp_size * (1 + self.has_gated_mlp)
        block: dict[str, tuple[int, ...]] = {}
        for name, shape in (
            ("qkv", (size, 3 * size)),
            ("projection", (size, size)),
            ("expansion", (size, expanded_size)),
            ("reduction", (self.mlp_size, size)),
        ):
            block |= {f"{name}_kernel": shape, f"{name}_bias": shape[1:]}
        vector_names = ("norm_scale", "norm_bias", "layer_scale")[: 2 + self.has_layer_scale]
        block |= {f"{branch}_{name}": (size,) for branch in ("attention", "mlp") for name in vector_names}
        return {
            "embedding.patch_kernel": (3 * self.patch_size**2, size),
            "embedding.patch_bias": (size,),
            "embedding.positions": (self.grid_size**2, size),
            "embedding.prefix_tokens": (1 + self.register_count, size),  # the class token, and then the registers
            **{f"blocks.{index}.{name}": shape for index in range(self.depth) for name, shape in block.items()},
            "norm.scale": (size,),
            "norm.bias": (size,),
        }

    def check_image_size(self, height: int, width: int) -> None:
        """Raises `InputError` unless the patches divide the image."""
        if height % self.patch_size or width % self.patch_size:
            smaller_size = max(1, min(height, width) // self.patch_size) * self.patch_size
            raise InputError(
                f"the model's patch size, {self.patch_size}, does not divide {height}×{width} images; "
                f"set --image_size to a multiple of it, such as {smaller_size} or {7 * self.patch_size}"
            )


class VisionTransformer(Classifier):
    """Patch embeddings, pre-norm transformer blocks, and a zero-initialized head on the class token.

    Args:
        architecture: The sizes and variants.
        weights: An array for each entry of `architecture.list_shapes()`.
        num_classes: The number of logits.
        compute: Its dtype is that of the matmuls. The residual stream, layer norm and softmax stay in float32.
    """

    def __init__(
        self, architecture: VitArchitecture, weights: Mapping[str, np.ndarray], num_classes: int, compute: ComputeConfig
    ) -> None:
        def create_params(prefix: str) -> nnx.Dict:
            paths = [path for path in weights if path.startswith(prefix)]
            return nnx.Dict({path.removeprefix(prefix): nnx.Param(to_device_array(weights[path])) for path in paths})

        self.embedding = create_params("embedding.")
        self.blocks = nnx.List([create_params(f"blocks.{index}.") for index in range(architecture.depth)])
        self.norm = create_params("norm.")
        self.head = Head(np.zeros((architecture.hidden_size, num_classes)))
        self.architecture = nnx.static(architecture)
        self.compute = compute

    def compute_features(self, images: Array) -> Array:
        architecture, dtype = self.architecture, self.compute.dtype
        tokens = _embed_patches(architecture, dtype, _read_params(self.embedding), images)
        *blocks, last_block = map(_read_params, self.blocks)
        for block in blocks:
            tokens = _apply_block(architecture, dtype, tokens.shape[1], block, tokens)
        class_token = _apply_block(architecture, dtype, 1, last_block, tokens)[:, 0]
        return _normalize(class_token, self.norm["scale"][...], self.norm["bias"][...], architecture.epsilon)


def _read_params(params: Any) -> dict[str, Array]:
    return {name: param[...] for name, param in params.items()}


def _embed_patches(architecture: VitArchitecture, dtype: DTypeLike, params: dict[str, Array], images: Array) -> Array:
    """Returns (N, tokens, D). Like a strided convolution, it drops the pixels that do not fill a patch."""
    size, (batch_size, height, width, channels) = architecture.patch_size, images.shape
    rows, columns = height // size, width // size
    if not rows or not columns:
        raise InputError(f"{height}×{width} images are smaller than the model's patch size, {size}; raise --scales")
    patches = images[:, : rows * size, : columns * size].reshape(batch_size, rows, size, columns, size * channels)
    patches = patches.swapaxes(2, 3).reshape(batch_size, rows * columns, size * size * channels)
    tokens = _apply_linear(patches.astype(dtype), params, "patch")
    tokens += resize_grid(params["positions"], rows, columns, antialias=architecture.antialias)[None]
    prefix_tokens = jnp.broadcast_to(params["prefix_tokens"][None], (batch_size, *params["prefix_tokens"].shape))
    return jnp.concatenate([prefix_tokens, tokens], 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # so that all blocks share one trace
def _apply_block(
    architecture: VitArchitecture, dtype: DTypeLike, output_count: int, params: dict[str, Array], tokens: Array
) -> Array:
    """Returns the block's output for the first `output_count` of the (N, T, D) `tokens`."""

    def normalize(tokens: Array, branch: str) -> Array:
        scale, bias = params[f"{branch}_norm_scale"], params[f"{branch}_norm_bias"]
        return _normalize(tokens, scale, bias, architecture.epsilon).astype(dtype)

    def add_residual(tokens: Array, update: Array, branch: str) -> Array:
        if architecture.has_layer_scale:
            update *= params[f"{branch}_layer_scale"][None, None]
        # Without the barrier, XLA on a CPU sums the gradients of all later blocks again for each block.
        return lax.optimization_barrier(tokens + update)

    queries, keys, values = jnp.split(_apply_linear(normalize(tokens, "attention"), params, "qkv").astype(dtype), 3, -1)
    attended = _attend(queries[:, :output_count], keys, values, architecture.head_count)
    tokens = add_residual(tokens[:, :output_count], _apply_linear(attended, params, "projection"), "attention")
    hidden = _apply_linear(normalize(tokens, "mlp"), params, "expansion")
    if architecture.has_gated_mlp:
        gate, hidden = jnp.split(hidden, 2, -1)
        hidden *= jax.nn.silu(gate)
    else:
        hidden = select_gelu(dtype)(hidden)
    return add_residual(tokens, _apply_linear(hidden.astype(dtype), params, "reduction"), "mlp")


def _attend(queries: Array, keys: Array, values: Array, head_count: int) -> Array:
    """Returns the (N, Q, D) multi-head attention of (N, Q, D) `queries` to (N, T, D) `keys` and `values`."""
    shape, head_size = queries.shape, queries.shape[-1] // head_count
    queries, keys, values = (
        array.reshape(*array.shape[:2], head_count, head_size).swapaxes(1, 2) for array in (queries, keys, values)
    )
    scores = _multiply(queries, keys.swapaxes(2, 3)).astype(jnp.float32) * head_size**-0.5
    return _multiply(jax.nn.softmax(scores).astype(values.dtype), values).swapaxes(1, 2).reshape(shape)


def _apply_linear(inputs: Array, params: dict[str, Array], name: str) -> Array:
    """Multiplies the (N, T, C) `inputs` in their own dtype, and adds the bias in float32."""
    return _multiply(inputs, params[f"{name}_kernel"].astype(inputs.dtype)) + params[f"{name}_bias"][None, None]


def _multiply(left: Array, right: Array) -> Array:
    # An accelerator would otherwise round float32 to at most ten mantissa bits.
    return jnp.matmul(left, right, precision="highest" if left.dtype == jnp.float32 else None)


def _normalize(values: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    centered = values - values.mean(-1, keepdims=True)
    normalized = centered * lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + epsilon)
    return normalized * lax.broadcast_to_rank(scale, values.ndim) + lax.broadcast_to_rank(bias, values.ndim)
