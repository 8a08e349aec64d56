"""The compiled input pipeline: from stored examples on the device to one device's shard of a batch.

All randomness comes from the seed, the epoch and the example's id, so that neither a restart nor the number
of devices changes it.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxls.data.batch_plan import BatchPlan
from jaxls.data.preprocessing import Normalization, Preprocessor
from jaxls.runtime.data_parallel import DEVICE_AXIS
from jaxls.runtime.rng import RandomStream, make_example_keys, make_stream_key
from jaxls.smoothing.rows import blend


class EpochData(NamedTuple):
    """Holds one epoch's data, replicated on every device."""

    epoch: Any  # counted from 0
    first_step: Any
    order: Any  # (N,) example ids
    labels: Any  # (N,)
    inputs: Any  # (N, ...), or `None` if they are streamed
    augmentations: Any = None  # from `BatchSampler.sample_augmentations`
    weights: Any = None  # (N,) by example id, with pruning


class TrainBatch(NamedTuple):
    """Holds one device's shard of a batch. Each field begins with the axes (microbatches, examples)."""

    inputs: Array  # normalized
    labels: Array  # class indices, or distributions when mixed
    classes: Array  # each example's own class index, before any mixing
    ids: Array


@dataclasses.dataclass(frozen=True)
class BatchSampler:
    """Gathers, augments and mixes the batch of each step."""

    plan: BatchPlan
    num_classes: int
    preprocessor: Preprocessor
    mixup: float = 0
    cutmix: float = 0

    def shuffle_ids(self, seed: Any, epoch: Any) -> Array:
        """Returns the (train_size,) permutation of example ids for the scalars `seed` and `epoch`."""
        key = jax.random.fold_in(make_stream_key(seed, RandomStream.ORDER), epoch)
        return jax.random.permutation(key, self.plan.train_size)

    def sample_augmentations(self, seed: Any, visit_counts: Any, stored_shape: tuple[int, ...]) -> Any:
        """Returns each example's augmentation parameters for one epoch, which keeps random numbers out of the step.

        Without pruning, the (train_size,) `visit_counts` all equal the epoch.
        """
        keys = make_example_keys(make_stream_key(seed, RandomStream.AUGMENTATION), jnp.arange(self.plan.train_size))
        sample = functools.partial(self.preprocessor.sample_augmentation, stored_shape=stored_shape)
        return jax.vmap(sample)(keys, visit_counts)

    def compute_batch_indices(self) -> np.ndarray:
        """Returns the indices in a batch of each device's examples and any mixing partners: (devices, 1 or 2, n)."""
        plan = self.plan
        indices = np.arange(plan.batch_size).reshape(plan.microbatch_count, plan.device_count, -1).swapaxes(0, 1)
        indices = indices.reshape(plan.device_count, 1, -1)
        # The order is random already, so the previous example is a random partner.
        return np.concatenate([indices, (indices - 1) % plan.batch_size], 1) if self.mixup or self.cutmix else indices

    def sample_batch(
        self,
        step: Array,
        seed: Array,
        normalization: Normalization,
        data: EpochData,
        streamed_inputs: Array | None,
        scale: float,
    ) -> TrainBatch:
        """Returns this device's shard of the batch of `step`.

        Args:
            step: The scalar step, counted over the whole run.
            seed: The run's scalar seed.
            normalization: The input normalization.
            data: The data of the epoch that contains `step`.
            streamed_inputs: (steps, 1 or 2, n, ...), this device's examples for consecutive steps, or `None`.
            scale: The image scale, for progressive resizing.
        """
        step = (step - data.first_step) % self.plan.full_epoch_steps
        batch_indices = jnp.asarray(self.compute_batch_indices())[lax.axis_index(DEVICE_AXIS)]
        ids = data.order[step * self.plan.batch_size + batch_indices]
        stored_inputs = data.inputs[ids] if streamed_inputs is None else streamed_inputs[step % len(streamed_inputs)]

        def augment_row(row: int) -> Array:
            parameters = jax.tree.map(lambda values: values[ids[row]], data.augmentations)
            return normalization.apply(jax.vmap(self.preprocessor.augment)(stored_inputs[row], parameters))

        inputs, classes = augment_row(0), data.labels[ids[0]]
        labels = classes
        if len(ids) > 1:
            epoch_key = jax.random.fold_in(make_stream_key(seed, RandomStream.MIXING), data.epoch)
            keys = make_example_keys(epoch_key, ids[0])
            mix_batch = jax.vmap(functools.partial(self.preprocessor.mix, mixup=self.mixup, cutmix=self.cutmix))
            inputs, partner_weights = mix_batch(inputs, augment_row(1), keys)
            example_labels, partner_labels = jax.nn.one_hot(data.labels[ids], self.num_classes)
            labels = blend(example_labels, partner_labels, partner_weights[:, None])
        batch = TrainBatch(self.preprocessor.resize(inputs, scale), labels, classes, ids[0])
        return jax.tree.map(lambda rows: rows.reshape(self.plan.microbatch_count, -1, *rows.shape[1:]), batch)
