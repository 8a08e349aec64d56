"""The architectures of the pretrained models that the tests name, as a run stores them."""

from jaxls.models.resnet import RESNETS
from jaxls.models.vit import VitArchitecture

_DINOV2_SMALL = VitArchitecture(
    source="dinov2",
    patch_size=14,
    grid_size=37,
    hidden_size=384,
    mlp_size=1536,
    depth=12,
    head_count=6,
    register_count=0,
    epsilon=1e-6,
    has_layer_scale=True,
    has_gated_mlp=False,
    has_class_position=True,
    antialias=False,
)
ARCHITECTURES = {
    "timm/resnet18.a1_in1k": RESNETS["resnet18"]._replace(large_stem=True)._asdict(),
    "timm/resnet50.tv_in1k": RESNETS["resnet50"]._replace(large_stem=True)._asdict(),
    "facebook/dinov2-small": _DINOV2_SMALL._asdict(),
    "mock/two-block-dinov2": _DINOV2_SMALL._replace(depth=2)._asdict(),
}
