"""The model family for pretrained weights: ResNets and vision transformers, from Hugging Face or from disk."""

import numpy as np

from jaxls import files
from jaxls.data.preprocessing import Normalization
from jaxls.errors import InputError
from jaxls.models import hub, resnet_weights, vit_weights
from jaxls.models.layers import Classifier, ComputeConfig
from jaxls.models.resnet import Architecture, ResNet
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec
from jaxls.models.vit import VisionTransformer, VitArchitecture


def _create_spec(request: ModelRequest) -> ModelSpec:
    """A `legacy` run ignores the model's config, and has ImageNet's normalization."""
    name = request.name
    if request.width != 1:
        raise InputError(f"--width={request.width} cannot change the pretrained {name}")
    if stored := request.architecture:
        if "patch_size" in stored:
            return _create_vit_spec(VitArchitecture(**stored), None)
        return _create_resnet_spec(Architecture(**stored), None, name)
    config, statistics = ({}, hub.IMAGENET_STATISTICS) if request.legacy else hub.read_config(name, download=True)
    if not vit_weights.is_transformer(config):
        resnet_weights.check_config(config, name)
    tensors = hub.fetch_tensors(name)
    if vit_weights.is_transformer(config) or vit_weights.has_class_token(tensors):
        spec = _create_vit_spec(*vit_weights.import_weights(config, tensors, name))
    else:
        spec = _create_resnet_spec(resnet_weights.infer_architecture(tensors, name), tensors, name)
    mean, std = (255 * np.array(values, np.float32) for values in statistics)
    return spec._replace(normalization=Normalization(mean, std))


def _create_resnet_spec(architecture: Architecture, tensors: hub.Tensors | None, name: str) -> ModelSpec:
    def build_model(sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        model = ResNet(architecture, sample.shape[-1], num_classes, compute, np.random.default_rng(seed))
        if tensors is not None:
            resnet_weights.load_backbone(model, tensors, name)
        return model

    return ModelSpec(FAMILY, build_model, architecture._asdict())


def _create_vit_spec(architecture: VitArchitecture, weights: hub.Tensors | None) -> ModelSpec:
    def build_model(sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        architecture.check_image_size(*sample.shape[1:3])
        arrays = weights or {path: np.zeros(shape, np.float32) for path, shape in architecture.list_shapes().items()}
        return VisionTransformer(architecture, arrays, num_classes, compute)

    return ModelSpec(FAMILY, build_model, architecture._asdict())


def _compute_fingerprints(request: ModelRequest) -> dict[str, str]:
    """Omits files that are no longer on disk, because a completed run does not need them."""
    if not (weights_path := hub.find_file(request.name, hub.WEIGHTS_NAME, download=False)):
        return {}
    statistics = hub.IMAGENET_STATISTICS if request.legacy else hub.read_config(request.name, download=False)[1]
    return {
        f"the weights of {request.name}": files.compute_checksum(files.resolve_path(weights_path)),
        f"the normalization of {request.name}": repr(tuple(statistics)),
    }


FAMILY = ModelFamily(
    hub.is_pretrained,
    _create_spec,
    compute_fingerprints=_compute_fingerprints,
    is_path=hub.is_local,
    is_pretrained=True,
)
