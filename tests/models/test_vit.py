import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from jaxls.errors import InputError
from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest
from tests.models.references import TRANSFORMER_CONFIGS, TRANSFORMER_IMAGES, read_reference, write_transformer


def build_model(images=TRANSFORMER_IMAGES, dtype=jnp.float32):
    return create_model_spec(ModelRequest("checkpoint")).build(images, 3, ComputeConfig(XLA_BACKEND, dtype), 0)


def compute_features(model, images=TRANSFORMER_IMAGES):
    return nnx.jit(lambda model: model.compute_features(images))(model)


@pytest.mark.parametrize("name", TRANSFORMER_CONFIGS)
def test_transformer_at_another_image_size_matches_pytorch(name):
    write_transformer(name)
    assert_allclose(compute_features(build_model()), read_reference(f"{name} features"), atol=2e-5)


def test_transformer_in_bfloat16_is_near_pytorch():
    write_transformer("dinov2")
    features = compute_features(build_model(dtype=jnp.bfloat16))
    assert features.dtype == jnp.float32
    assert 1e-4 < np.abs(features - np.array(read_reference("dinov2 features"))).max() < 5e-2


def test_transformer_with_a_partial_patch_ignores_it():
    """Progressive resizing gives such sizes."""
    write_transformer("vit")
    images = np.pad(TRANSFORMER_IMAGES, ((0, 0), (0, 3), (0, 1), (0, 0)), constant_values=9)
    assert_allclose(compute_features(build_model(), images), read_reference("vit features"), atol=2e-5)
    with pytest.raises(InputError, match="smaller than the model's patch size"):
        jax.eval_shape(build_model().compute_features, images[:, :3])


def test_transformer_with_an_indivisible_image_size_suggests_another():
    write_transformer("vit")
    with pytest.raises(InputError, match=r"does not divide 10×10 images; .* such as 8 or"):
        build_model(np.zeros((1, 10, 10, 3)))


def test_transformer_with_a_preprocessor_config_has_its_normalization():
    write_transformer("vit")
    assert_allclose(create_model_spec(ModelRequest("checkpoint")).normalization[:2], np.full((2, 3), 127.5))
    Path("checkpoint/preprocessor_config.json").write_text(json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
    assert_allclose(
        create_model_spec(ModelRequest("checkpoint/model.safetensors")).normalization[:2], [[0] * 3, [255] * 3]
    )


@pytest.mark.parametrize(
    ("name", "config", "overrides", "message"),
    [
        ("vit", {"hidden_act": "relu"}, {}, "sets hidden_act=relu"),
        ("vit", {"num_attention_heads": 3}, {}, "3 attention heads do not divide"),
        ("vit", {"model_type": "swin"}, {}, "unsupported model_type swin"),
        ("timm_vit", {"architecture": "vit_base_patch16_clip_224"}, {}, "names the architecture vit_base_patch16_clip"),
        ("timm_vit", {"architecture": None, "model_args": {}}, {}, "no config.json that names"),
        ("timm_vit", {"global_pool": "avg"}, {}, "sets global_pool=avg"),
        ("timm_vit", {}, {"blocks.1.norm2.bias": None}, "blocks.1.norm2.bias is missing"),
        ("timm_vit", {}, {"norm.bias": np.ones(7)}, r"norm.bias has shape \(7,\)"),
        ("timm_vit", {}, {"dist_token": np.ones(1)}, "unexpected tensor dist_token"),
    ],
)
def test_transformer_with_an_unsupported_variant_raises(name, config, overrides, message):
    tensors = write_transformer(name) | overrides
    save_file({key: value for key, value in tensors.items() if value is not None}, "checkpoint/model.safetensors")
    Path("checkpoint/config.json").write_text(json.dumps(TRANSFORMER_CONFIGS[name] | config))
    with pytest.raises(InputError, match=message):
        build_model()
