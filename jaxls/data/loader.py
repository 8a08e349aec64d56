"""Transfers the training examples to the devices: all at once, or in chunks through Grain."""

import contextlib
import functools
import math
import os
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxls.data import crop_stream
from jaxls.data.dataset import Split
from jaxls.data.encoded_images import EncodedImageStore
from jaxls.data.preprocessing import ImagePreprocessor
from jaxls.data.pruning import EpochSelection, PruningState, select_examples
from jaxls.data.sampler import BatchSampler, EpochData
from jaxls.runtime.data_parallel import DataParallel

_CHUNK_BYTES = 32 << 20  # on each host
_MAX_RESIDENT_CPU_BYTES = 1 << 30


class DataChunk(NamedTuple):
    """Holds the data for the steps before `end_step`, which lie in one epoch."""

    end_step: int
    epoch_data: EpochData
    streamed_inputs: Any  # sharded, or `None` if `epoch_data` has all inputs


class DataLoader:
    """Provides a split's examples to the devices, in the order of `sampler`."""

    def __init__(self, split: Split, sampler: BatchSampler, parallel: DataParallel, stream: bool | None) -> None:
        """If `stream` is `None`, it streams in multi-host runs and if the split is too large for device memory.

        Encoded images are always streamed, as random resized crops.
        """
        self._split, self._plan, self._parallel = split, sampler.plan, parallel
        example_bytes = split.input_spec.nbytes
        batch_indices = sampler.compute_batch_indices()
        self._local_batch_indices = batch_indices[parallel.local_indices]
        self._crops = None
        if isinstance(split.store, EncodedImageStore) and isinstance(sampler.preprocessor, ImagePreprocessor):
            size, stream = sampler.preprocessor.size, True
            self._crops = crop_stream.CropStream(
                split.store, split.rows, self._plan, size, self._local_batch_indices[:, None]
            )
        self.is_streaming = _should_stream(split.size * example_bytes, parallel) if stream is None else stream
        self._resident_data = parallel.replicate(
            {"labels": split.labels, "inputs": None if self.is_streaming else split.read_inputs()}
        )
        # Every host must split an epoch at the same steps.
        step_bytes = batch_indices.size * example_bytes // jax.process_count()
        self._chunk_steps = min(max(1, _CHUNK_BYTES // step_bytes), self._plan.full_epoch_steps)
        self._shuffle_ids = jax.jit(sampler.shuffle_ids)
        self._sample_augmentations = jax.jit(
            functools.partial(sampler.sample_augmentations, stored_shape=split.input_spec.shape)
        )

    def iterate_chunks(self, seed: int, step: int, pruning: PruningState | None = None) -> Generator[DataChunk]:
        """Yields the chunks of the run with `seed`, from the one that contains `step` to the last.

        With `pruning`, it stops after the epoch of `step`, whose margins select the examples of the next.
        """
        plan, first_epoch = self._plan, self._plan.locate_step(step)[0]
        epochs = range(first_epoch, plan.epochs if pruning is None else first_epoch + 1)
        pruned = None if pruning is None else select_examples(pruning, self._split.labels, plan, seed, first_epoch)
        get_selection = functools.lru_cache(2)(lambda epoch: pruned or self._select_all_examples(seed, epoch))
        load_epoch = functools.lru_cache(1)(lambda epoch: self._load_epoch(seed, epoch, get_selection(epoch)))
        if self._crops is not None:
            workers = crop_stream.select_worker_counts(os.process_cpu_count() or 1)
            steps = range(step, plan.epoch_boundaries[epochs.stop])
            batches = self._crops.iterate_batches(seed, steps, workers, None if pruned is None else pruned.order)
            with contextlib.closing(batches):
                for batch_step, crops in enumerate(batches, step):
                    epoch_data = load_epoch(plan.locate_step(batch_step)[0])
                    yield DataChunk(batch_step + 1, epoch_data, self._parallel.shard(crops))
            return
        if not self.is_streaming:
            for epoch in epochs:
                yield DataChunk(plan.epoch_boundaries[epoch + 1], load_epoch(epoch), None)
            return
        import grain  # a lazy import, because it takes a second

        def read_chunk(index: int) -> tuple[int, int, np.ndarray]:
            """Returns the epoch, the end step, and this host's inputs. An epoch's last chunk repeats its last step."""
            epoch, index = first_epoch + index // chunks_per_epoch, index % chunks_per_epoch
            steps = np.minimum(index * self._chunk_steps + np.arange(self._chunk_steps), epoch_steps - 1)
            order_indices = steps[None, :, None, None] * plan.batch_size + self._local_batch_indices[:, None]
            inputs = self._split.read_inputs(get_selection(epoch).order[order_indices])
            return epoch, plan.epoch_boundaries[epoch] + int(steps[-1]) + 1, inputs

        epoch_steps = plan.epoch_step_counts[first_epoch]  # the same in all `epochs`
        chunks_per_epoch = math.ceil(epoch_steps / self._chunk_steps)
        first_index = plan.locate_step(step)[1] // self._chunk_steps
        chunks = grain.MapDataset.range(first_index, len(epochs) * chunks_per_epoch).map(read_chunk)
        for epoch, end_step, inputs in chunks.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)):
            yield DataChunk(end_step, load_epoch(epoch), self._parallel.shard(inputs))

    def _select_all_examples(self, seed: int, epoch: int) -> EpochSelection:
        if self._crops is not None:
            order = crop_stream.shuffle_ids(self._plan.train_size, seed, epoch)
        else:
            order = np.asarray(self._shuffle_ids(np.uint32(seed), np.int32(epoch)))
        return EpochSelection(order, np.full(len(order), epoch, np.int32))

    def _load_epoch(self, seed: int, epoch: int, selection: EpochSelection) -> EpochData:
        augmentations = self._sample_augmentations(np.uint32(seed), selection.visit_counts)
        first_step = np.int32(self._plan.epoch_boundaries[epoch])
        data = EpochData(np.int32(epoch), first_step, selection.order, None, None, augmentations, selection.weights)
        return self._parallel.replicate(data)._replace(**self._resident_data)


def _should_stream(byte_count: int, parallel: DataParallel) -> bool:
    if parallel.spans_hosts:
        return True
    if memory := parallel.devices[0].memory_stats():
        return byte_count > memory["bytes_limit"] / 4
    return byte_count * len(parallel.devices) > _MAX_RESIDENT_CPU_BYTES
