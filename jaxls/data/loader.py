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
            EpochData(None, split.labels, None if self.is_streaming else split.read_inputs())
        )
        # Every host must split an epoch at the same steps.
        step_bytes = batch_indices.size * example_bytes // jax.process_count()
        self._chunk_steps = min(max(1, _CHUNK_BYTES // step_bytes), self._plan.steps_per_epoch)
        self._shuffle_ids = jax.jit(sampler.shuffle_ids)
        self._get_order = functools.lru_cache(2)(self._compute_order)

    def iterate_chunks(self, seed: int, step: int) -> Generator[DataChunk]:
        """Yields the chunks of the run with `seed`, from the one that contains `step` to the last."""
        plan = self._plan
        load_epoch = functools.lru_cache(1)(functools.partial(self._load_epoch, seed))
        if self._crops is not None:
            workers = crop_stream.select_worker_counts(os.process_cpu_count() or 1)
            with contextlib.closing(self._crops.iterate_batches(seed, step, workers)) as batches:
                for batch_step, crops in enumerate(batches, step):
                    epoch_data = load_epoch(batch_step // plan.steps_per_epoch)
                    yield DataChunk(batch_step + 1, epoch_data, self._parallel.shard(crops))
            return
        first_epoch, step = divmod(step, plan.steps_per_epoch)
        if not self.is_streaming:
            for epoch in range(first_epoch, plan.epochs):
                yield DataChunk((epoch + 1) * plan.steps_per_epoch, load_epoch(epoch), None)
            return
        import grain  # a lazy import, because it takes a second

        chunks_per_epoch = math.ceil(plan.steps_per_epoch / self._chunk_steps)
        first_index = first_epoch * chunks_per_epoch + step // self._chunk_steps
        indices = grain.MapDataset.range(first_index, plan.epochs * chunks_per_epoch)
        chunks = indices.map(lambda index: self._read_chunk(seed, *divmod(index, chunks_per_epoch)))
        for epoch, end_step, inputs in chunks.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)):
            yield DataChunk(epoch * plan.steps_per_epoch + end_step, load_epoch(epoch), self._parallel.shard(inputs))

    def _compute_order(self, seed: int, epoch: int) -> np.ndarray:
        if self._crops is not None:
            return crop_stream.shuffle_ids(self._plan.train_size, seed, epoch)
        return np.asarray(self._shuffle_ids(np.uint32(seed), np.int32(epoch)))

    def _load_epoch(self, seed: int, epoch: int) -> EpochData:
        return self._resident_data._replace(order=self._parallel.replicate(self._get_order(seed, epoch)))

    def _read_chunk(self, seed: int, epoch: int, index: int) -> tuple[int, int, np.ndarray]:
        """Returns the epoch, the end step in it, and this host's inputs. The last chunk repeats its last step."""
        steps = np.minimum(index * self._chunk_steps + np.arange(self._chunk_steps), self._plan.steps_per_epoch - 1)
        order_indices = steps[None, :, None, None] * self._plan.batch_size + self._local_batch_indices[:, None]
        return epoch, int(steps[-1]) + 1, self._split.read_inputs(self._get_order(seed, epoch)[order_indices])


def _should_stream(byte_count: int, parallel: DataParallel) -> bool:
    if parallel.spans_hosts:
        return True
    if memory := parallel.devices[0].memory_stats():
        return byte_count > memory["bytes_limit"] / 4
    return byte_count * len(parallel.devices) > _MAX_RESIDENT_CPU_BYTES
