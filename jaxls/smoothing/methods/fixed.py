"""Methods whose targets depend on the label alone."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr

from jaxls.errors import InputError
from jaxls.smoothing.batch import Batch
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.options import ScalarOrSchedule, check_boolean, make_option_fn
from jaxls.smoothing.rows import blend, compute_smoothed_cross_entropy, to_distributions


def get_labels(learned: Any, batch: Batch) -> Array:
    """Returns the (B, K) labels. This is the `target_fn` of methods that change only the loss."""
    return batch.labels


def hard() -> Method:
    """Returns the baseline without smoothing, whose loss is the cross-entropy to the label."""
    return uniform(0.0)


def uniform(epsilon: ScalarOrSchedule = 0.1, exclude_label: bool = False) -> Method:
    """Returns uniform label smoothing, whose loss is the cross-entropy to (1 - ε)·label + ε/K.

    Szegedy 2016, Rethinking the Inception Architecture for Computer Vision.

    Args:
        epsilon: ε, the probability mass that is distributed uniformly, at most 1. A negative value sharpens the label
            (Wei 2022), and the loss is then unbounded below.
        exclude_label: Whether to distribute ε over only the K - 1 other classes (He 2019).
    """
    epsilon_fn = make_option_fn("epsilon", epsilon, -math.inf, 1)
    check_boolean("exclude_label", exclude_label)

    def compute_targets(learned: Any, batch: Batch) -> Array:
        return blend(
            batch.labels, _make_non_label_uniform(batch) if exclude_label else batch.uniform, epsilon_fn(batch)
        )

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        if exclude_label:
            return batch.cross_entropy(targets)
        return compute_smoothed_cross_entropy(batch.logits, batch.examples.labels, epsilon_fn(batch))

    return method(compute_targets, loss_fn=compute_losses)


def disturb_label(rate: ScalarOrSchedule = 0.1, seed: int = 0) -> Method:
    """Returns DisturbLabel, which randomly replaces labels with classes sampled uniformly from all K.

    Xie 2016, DisturbLabel: Regularizing CNN on the Loss Layer.

    Args:
        rate: The probability that a label is resampled.
        seed: The seed of the random stream for calls that pass no `key`. The state counts those calls.
    """
    rate_fn = make_option_fn("rate", rate, 0, 1)
    if not isinstance(seed, int):
        raise InputError(f"seed must be an integer, not {seed!r}")

    def compute_targets(call_count: Array, batch: Batch) -> Array:
        key = batch.key if batch.has("key") else jax.random.fold_in(jax.random.key(seed), call_count)
        sample_uniform = jax.vmap(lambda key: jax.random.uniform(key, (2, 1), batch.labels.dtype), out_axes=1)
        rate_sample, class_sample = sample_uniform(batch.example_keys(key))
        classes = _find_unmasked_class(batch.present, jnp.floor(class_sample * batch.num_present).astype(jnp.int32))
        return jnp.where(rate_sample < rate_fn(batch), to_distributions(classes, batch.labels), batch.labels)

    def update(call_count: Array, batch: Batch, targets: Array) -> Array:
        return call_count if batch.has("key") else jnp.where(batch.weights.any(), call_count + 1, call_count)

    return method(compute_targets, init_fn=lambda task: jnp.int32(0), update_fn=update)


def tf_kd(
    alpha: ScalarOrSchedule = 0.1, temperature: ScalarOrSchedule = 20.0, multiplier: ScalarOrSchedule = 100.0
) -> Method:
    """Returns teacher-free distillation, whose loss is (1 - α)·CE + α·multiplier·KL(t, p)/K.

    The virtual teacher t is softmax(v/temperature), where v is 0.99 at the label and 0.01/(K - 1) elsewhere.

    Yuan 2020, Revisiting Knowledge Distillation via Label Smoothing Regularization.

    Args:
        alpha: α, the weight of the distillation term, in [0, 1].
        temperature: The teacher's positive softmax temperature.
        multiplier: A positive scale of the distillation term.
    """
    alpha_fn = make_option_fn("alpha", alpha, 0, 1)
    temperature_fn = make_option_fn("temperature", temperature, exclude_low=True)
    multiplier_fn = make_option_fn("multiplier", multiplier, exclude_low=True)

    def compute_teacher(batch: Batch) -> tuple[Array, Array]:
        """Returns the (B, 1) weight of the KL term, and the teacher's total mass on the non-label classes."""
        other_count = batch.num_present - 1
        odds = other_count * jnp.exp((0.01 / jnp.maximum(other_count, 1) - 0.99) / temperature_fn(batch))
        return alpha_fn(batch) * multiplier_fn(batch) / batch.num_present, odds / (1 + odds)

    def compute_targets(learned: Any, batch: Batch) -> Array:
        weight, other_mass = compute_teacher(batch)
        return blend(batch.labels, _make_non_label_uniform(batch), other_mass * weight / (1 - alpha_fn(batch) + weight))

    def compute_losses(learned: Any, batch: Batch, targets: Array) -> Array:
        weight, other_mass = compute_teacher(batch)
        entropy = entr(1 - other_mass) + entr(other_mass) + other_mass * jnp.log(jnp.maximum(batch.num_present - 1, 1))
        return (1 - alpha_fn(batch) + weight[:, 0]) * batch.cross_entropy(targets) - (weight * entropy)[:, 0]

    return method(compute_targets, loss_fn=compute_losses)


def ordinal(temperature: ScalarOrSchedule = 1.0) -> Method:
    """Returns soft ordinal labels: the cross-entropy to softmax(-|k - label|/temperature) over the class indices k.

    Díaz 2019, Soft Labels for Ordinal Regression.

    Args:
        temperature: The positive distance between class indices over which the target falls by a factor of e.
    """
    temperature_fn = make_option_fn("temperature", temperature, exclude_low=True)

    def compute_targets(learned: Any, batch: Batch) -> Array:
        classes, dtype = jnp.arange(batch.num_classes, dtype=jnp.int32), batch.labels.dtype

        def compute_kernel(centers: Array) -> Array:
            return jnp.exp(-jnp.abs(centers[:, None] - classes[None]).astype(dtype) / temperature_fn(batch))

        if batch.indices is not None:
            return batch.restrict(compute_kernel(batch.indices))
        kernel = compute_kernel(classes)
        normalizers = jnp.matmul(batch.present.astype(dtype), kernel, precision="highest")
        scales = batch.labels / jnp.where(normalizers == 0, 1, normalizers)
        return batch.restrict(jnp.matmul(scales, kernel, precision="highest"))

    return method(compute_targets)


@jax.jit
def _find_unmasked_class(present: Array, ranks: Array) -> Array:
    """Returns the (B,) index of the unmasked class that has (B, 1) `ranks` unmasked classes before it.

    It searches blocks of √K classes and then one block, because a cumulative sum over all K is slow.
    """
    block_size = math.isqrt(present.shape[-1])
    blocks = jnp.pad(present, [(0, 0), (0, -present.shape[-1] % block_size)])
    blocks = blocks.reshape(len(present), blocks.shape[-1] // block_size, block_size)
    counts = blocks.sum(-1, dtype=jnp.int32)
    is_before = counts.cumsum(-1, jnp.int32) <= ranks
    block_indices = is_before.sum(-1, dtype=jnp.int32)
    ranks -= counts.sum(-1, jnp.int32, keepdims=True, where=is_before)
    block = jnp.take_along_axis(blocks, block_indices[:, None, None], 1, mode="clip")[:, 0]
    return block_indices * block_size + (block.cumsum(-1, jnp.int32) <= ranks).sum(-1, dtype=jnp.int32)


def _make_non_label_uniform(batch: Batch) -> Array:
    """Returns the uniform distribution over the unmasked non-label classes, or the label if there are none."""
    other_count = batch.num_present - 1
    return jnp.where(other_count == 0, batch.labels, jnp.where(batch.present, 1 - batch.labels, 0) / other_count)
