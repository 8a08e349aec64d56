"""Small modules of a user, for `--model=tests.gpu.networks:NAME`."""

from flax import linen, nnx


class NnxNet(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.conv = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, num_classes, rngs=rngs)

    def __call__(self, images):
        feature_maps = nnx.max_pool(nnx.relu(self.norm(self.conv(images))), (2, 2), (2, 2))
        return self.head(self.dropout(feature_maps.mean((1, 2))))


class LinenNet(linen.Module):
    num_classes: int
    width: float = 1

    @linen.compact
    def __call__(self, images):
        feature_maps = linen.relu(linen.Conv(round(8 * self.width), (3, 3))(images))
        return linen.Dense(self.num_classes)(feature_maps.mean((1, 2)))
