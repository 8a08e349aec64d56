"""PyTorch implementations of the trainer's models, with identical layers, for RGB images."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor, nn

_MAX_SMALL_STEM_SIZE = 64


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        mid_channels = out_channels // 4
        if bottleneck:
            conv_specs = [
                (in_channels, mid_channels, 1, 1),
                (mid_channels, mid_channels, 3, stride),
                (mid_channels, out_channels, 1, 1),
            ]
        else:
            conv_specs = [(in_channels, out_channels, 3, stride), (out_channels, out_channels, 3, 1)]
        layers = [layer for spec in conv_specs for layer in (_create_conv_norm(*spec), nn.ReLU(True))]
        self.body = nn.Sequential(*layers[:-1])
        needs_projection = in_channels != out_channels
        self.shortcut = _create_conv_norm(in_channels, out_channels, 1, stride) if needs_projection else nn.Identity()

    def forward(self, feature_maps: Tensor) -> Tensor:
        return (self.body(feature_maps) + self.shortcut(feature_maps)).relu_()


def _create_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _create_resnet(depths: Sequence[int], width: int, bottleneck: bool, num_classes: int, image_size: int) -> nn.Module:
    if image_size > _MAX_SMALL_STEM_SIZE:
        layers = [_create_conv_norm(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    else:
        layers = [_create_conv_norm(3, width, 3, 1), nn.ReLU(True)]
    channels = width
    for stage, depth in enumerate(depths):
        out_channels = (4 * width if bottleneck else width) << stage
        for index in range(depth):
            layers.append(_ResidualBlock(channels, out_channels, 2 if stage and not index else 1, bottleneck))
            channels = out_channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, num_classes))


class _GlobalMaxPool(nn.Module):
    def forward(self, feature_maps: Tensor) -> Tensor:
        """Uses `max`, because the gradient of `amax` can be NaN when compiled in half precision."""
        return feature_maps.flatten(2).max(2).values


def create_speednet_body(
    activation: type[nn.Module] = nn.GELU, momentum: float = 0.4, eps: float = 1e-5
) -> nn.Sequential:
    """Returns the layers that map the whitening stem's (N, 24, H, W) output to (N, 256) features.

    `momentum` and `eps` are passed to batch normalization.
    """

    def create_norm(channels: int) -> nn.Module:
        layer = nn.BatchNorm2d(channels, eps, momentum)
        layer.weight.requires_grad_(False)
        return layer

    layers: list[nn.Module] = [nn.GELU()]
    for in_channels, out_channels in ((24, 64), (64, 256), (256, 256)):
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [create_norm(out_channels), activation()]
        layers += [nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)]
        layers += [create_norm(out_channels), activation()]
    return nn.Sequential(*layers, _GlobalMaxPool())


def _create_speednet(num_classes: int, image_size: int) -> nn.Module:
    stem = nn.Conv2d(3, 24, 2, bias=False).requires_grad_(False)
    return nn.Sequential(nn.ReflectionPad2d((0, 1, 0, 1)), stem, create_speednet_body(), nn.Linear(256, num_classes))


# (num_classes, image_size) -> model
MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "speednet": _create_speednet,
    "resnet18": functools.partial(_create_resnet, (2, 2, 2, 2), 64, False),
    "resnet50": functools.partial(_create_resnet, (3, 4, 6, 3), 64, True),
    "resnet20": functools.partial(_create_resnet, (3, 3, 3), 16, False),
    "resnet56": functools.partial(_create_resnet, (9, 9, 9), 16, False),
}
