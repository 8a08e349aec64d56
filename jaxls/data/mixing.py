"""Mixup (Zhang 2018) and CutMix (Yun 2019) for one pair of images, in JAX."""

import jax
import jax.numpy as jnp
from jax import Array


def mix_images(image: Array, partner: Array, key: Array, *, mixup: float, cutmix: float) -> tuple[Array, Array]:
    """Mixes `partner` into `image`. If both methods are enabled, each is chosen with probability 0.5.

    Args:
        image: (H, W, C) floats.
        partner: (H, W, C) floats.
        key: A random key.
        mixup: The α of Mixup's Beta(α, α), or 0 to disable it.
        cutmix: The α of CutMix's Beta(α, α), or 0 to disable it.

    Returns:
        The (H, W, C) mixed image, and the scalar weight of `partner` in it.
    """
    weight_key, cutmix_key = jax.random.split(key)
    selector, *box_center = jax.random.uniform(cutmix_key, (3,))
    use_cutmix = selector < 0.5 if mixup and cutmix else bool(cutmix)
    alpha = jnp.where(use_cutmix, float(cutmix), float(mixup))
    weight = jax.random.beta(weight_key, alpha, alpha)
    rows, columns = (
        jnp.abs((jnp.arange(size, dtype=jnp.float32) + 0.5) / size - center) < jnp.sqrt(weight) / 2
        for size, center in zip(image.shape[:2], box_center, strict=True)
    )
    mask = jnp.where(use_cutmix, (rows[:, None] & columns[None]).astype(jnp.float32), weight)
    # The weight is recomputed from the mask, since the image border may clip the box.
    return image + mask[..., None] * (partner - image), mask.mean()
