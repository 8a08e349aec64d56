"""The model family for `--model=module:function`."""

import jax
import numpy as np

from jaxls.models.layers import Classifier, ComputeConfig
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec
from jaxls.source_hash import compute_source_fingerprints


def _create_spec(request: ModelRequest) -> ModelSpec:
    from jaxls.models.flax_adapter import FlaxAdapter  # imported lazily, because it imports Linen

    def build_model(sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        return FlaxAdapter(request.name, jax.device_put(sample[:2]), num_classes, request.width, compute, seed)

    return ModelSpec(FAMILY, build_model)


FAMILY = ModelFamily(
    matches=lambda name: ":" in name,
    create_spec=_create_spec,
    compute_fingerprints=lambda request: compute_source_fingerprints(request.name),
    input_kinds=("image", "vector"),
    is_user_code=True,
    is_resizable=False,
    uses_backend=False,
)
