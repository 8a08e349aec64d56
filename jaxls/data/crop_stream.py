"""Streams batches of random resized crops, which Grain's workers decode while the devices train."""

import contextlib
import dataclasses
import functools
import math
import multiprocessing
import os
import random
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from jaxls.data.batch_plan import BatchPlan
from jaxls.data.encoded_images import EncodedImageStore
from jaxls.data.images import format_decode_error
from jaxls.data.random_crops import decode_random_crop
from jaxls.data.rules import ColorSpace

_MAX_TASK_IMAGE_COUNT = 16
# Decoding holds the GIL for about a tenth of its time, which limits the threads that one process can keep busy.
_MAX_SINGLE_PROCESS_CORES = 8
_THREADS_PER_PROCESS = 4
_MAX_PROCESS_COUNT = 32
_PREFETCHED_BATCH_COUNT = 2


class WorkerCounts(NamedTuple):
    """Specifies the parallelism of decoding, which does not affect the batches."""

    process_count: int  # 0 decodes in this process
    thread_count: int  # in each process


def select_worker_counts(core_count: int) -> WorkerCounts:
    """Returns about one thread for each core, in worker processes if there are many."""
    if core_count <= _MAX_SINGLE_PROCESS_CORES:
        return WorkerCounts(0, core_count)
    return WorkerCounts(min(core_count // _THREADS_PER_PROCESS, _MAX_PROCESS_COUNT), _THREADS_PER_PROCESS)


@functools.lru_cache(2)
def shuffle_ids(size: int, seed: int, epoch: int) -> np.ndarray:
    """Returns the (size,) order of an epoch. It uses NumPy, because a worker process has no access to the devices."""
    return np.random.RandomState([seed, epoch, 2]).permutation(size).astype(np.int32)


class _ReadFailure(NamedTuple):
    row: int
    reason: str


@dataclasses.dataclass(frozen=True)
class _CropDecoder:
    """Decodes one task, a part of a step's batch. Each worker process gets a pickled copy."""

    read_encoded: Callable[[int], bytes]
    rows: np.ndarray
    plan: BatchPlan
    size: tuple[int, int]
    seed: int
    task_positions: Sequence[np.ndarray]  # the indices in a batch that each of a step's tasks decodes
    color_space: ColorSpace
    order: np.ndarray | None  # replaces that of `shuffle_ids`

    def __call__(self, task_index: int) -> np.ndarray | _ReadFailure:
        step, part = divmod(task_index, len(self.task_positions))
        epoch, step = self.plan.locate_step(step)
        order = shuffle_ids(len(self.rows), self.seed, epoch) if self.order is None else self.order
        ids = order[step * self.plan.batch_size + self.task_positions[part]]
        crops = np.empty((len(ids), *self.size, 3), np.uint8)
        for index, example_id in enumerate(ids.tolist()):
            row, rng = int(self.rows[example_id]), random.Random(self.seed << 64 | epoch << 32 | example_id)
            try:
                crops[index] = decode_random_crop(self.read_encoded(row), self.size, rng, self.color_space)
            except Exception as error:  # Pillow's decoders raise many exception types
                return _ReadFailure(row, format_decode_error(error))
        return crops


@dataclasses.dataclass(frozen=True)
class CropStream:
    """Provides one host's part of each batch. A crop depends only on the seed, the epoch and the example's id.

    Attributes:
        store: The images.
        rows: (N,) the row in `store` of each example id.
        plan: The batch size and the step counts.
        size: The (height, width) of a crop.
        batch_indices: The indices in a batch that this host needs, in any shape.
    """

    store: EncodedImageStore
    rows: np.ndarray
    plan: BatchPlan
    size: tuple[int, int]
    batch_indices: np.ndarray

    def iterate_batches(
        self, seed: int, steps: range, workers: WorkerCounts, order: np.ndarray | None = None
    ) -> Generator[np.ndarray]:
        """Yields (*batch_indices.shape, *size, 3) uint8 crops for each of `steps`.

        If all `steps` lie in one epoch, the (N,) example ids `order` may replace its shuffle.
        """
        import grain  # a lazy import, because it takes a second

        # A mixing partner is also an example of the batch, and is decoded once.
        positions, inverse = np.unique(self.batch_indices, return_inverse=True)
        is_in_order = np.array_equal(positions, self.batch_indices.ravel())
        task_count = math.ceil(len(positions) / _MAX_TASK_IMAGE_COUNT)
        task_positions = np.array_split(positions, task_count)
        decoder = _CropDecoder(
            self.store.read_encoded,
            self.rows,
            self.plan,
            self.size,
            seed,
            task_positions,
            self.store.color_space,
            order,
        )

        def assemble_batch(parts: Sequence[np.ndarray | _ReadFailure]) -> np.ndarray | _ReadFailure:
            if failures := [part for part in parts if isinstance(part, _ReadFailure)]:
                return failures[0]
            crops = np.concatenate(parts)
            return (crops if is_in_order else crops[inverse]).reshape(*self.batch_indices.shape, *self.size, 3)

        tasks = grain.MapDataset.range(steps.start * task_count, steps.stop * task_count).map(decoder)
        parts = tasks.to_iter_dataset(grain.ReadOptions(workers.thread_count, 2 * workers.thread_count))
        if workers.process_count:
            parts = parts.mp_prefetch(grain.MultiprocessingOptions(workers.process_count), _initialize_worker)
        batches = grain.experimental.ThreadPrefetchIterDataset(
            parts.batch(task_count, batch_fn=assemble_batch), prefetch_buffer_size=_PREFETCHED_BATCH_COUNT
        )
        _ignore_pillow_warnings()
        with contextlib.closing(iter(batches)) as iterator:
            for batch in iterator:
                if isinstance(batch, _ReadFailure):
                    raise self.store.make_read_error(*batch)
                yield batch


def _ignore_pillow_warnings() -> None:
    """Malformed EXIF data is common in photos. `catch_warnings` cannot be used, because it is not thread-safe."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _initialize_worker(worker_index: int, worker_count: int) -> None:
    """Makes a worker process outlive a signal to its process group, but not the trainer, which saves on that signal."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    _ignore_pillow_warnings()

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
