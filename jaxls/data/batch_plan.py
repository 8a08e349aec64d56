"""Divides a run into epochs and steps, and a step among devices and microbatches."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from jaxls.errors import InputError
from jaxls.settings import parse_fractions

_MIN_SCALED_SIDE = 16
_MAX_BATCH_GROWTH = 1.05


@dataclasses.dataclass(frozen=True)
class BatchConfig:
    """Holds the flags of the same names."""

    batch_size: int
    accumulate: int
    norm_group_size: int
    epochs: int
    period_steps: int | None
    scales: str
    keep_fractions: str = "1"


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """Holds a run's effective batch sizes and step counts."""

    train_size: int
    batch_size: int
    norm_group_size: int
    device_count: int
    microbatch_count: int  # each is sharded over all devices, and contains whole norm groups
    epoch_step_counts: tuple[int, ...]  # examples that do not fill a batch are dropped, different ones in each epoch
    period_steps: int | None  # between two calls of the method's `end_epoch`; `None` calls it after each epoch
    scales: tuple[float, ...]

    @property
    def epochs(self) -> int:
        """The number of epochs in the run."""
        return len(self.epoch_step_counts)

    @property
    def full_epoch_steps(self) -> int:
        """The number of steps in an epoch without pruning."""
        return self.train_size // self.batch_size

    @functools.cached_property
    def is_pruned(self) -> bool:
        """Whether some epoch trains on only a part of the examples."""
        return min(self.epoch_step_counts) < self.full_epoch_steps

    @functools.cached_property
    def epoch_boundaries(self) -> tuple[int, ...]:
        """The first step of each epoch, followed by `total_steps`."""
        return (0, *itertools.accumulate(self.epoch_step_counts))

    @property
    def total_steps(self) -> int:
        """The number of steps in the run."""
        return self.epoch_boundaries[-1]

    @property
    def period_count(self) -> int:
        """The number of periods in the run, including a partial last one."""
        return math.ceil(self.total_steps / self.period_steps) if self.period_steps else self.epochs

    def locate_step(self, step: int) -> tuple[int, int]:
        """Returns the epoch of the run's `step`, and the step's index in that epoch. All count from 0."""
        epoch = bisect.bisect_right(self.epoch_boundaries, step) - 1
        return epoch, step - self.epoch_boundaries[epoch]

    def get_period_end(self, step: int) -> int:
        """Returns the first step of the period after that of `step`."""
        if self.period_steps:
            return step - step % self.period_steps + self.period_steps
        return self.epoch_boundaries[self.locate_step(step)[0] + 1]

    def get_scale(self, epoch: int) -> float:
        """Returns the image scale of `epoch`, counted from 0. The last epoch always has the last scale."""
        return _get_epoch_value(self.scales, epoch, self.epochs)


def make_batch_plan(
    config: BatchConfig,
    train_size: int,
    side: int,
    device_count: int,
    *,
    small_microbatches: bool,
    stored_batch_size: int | None = None,
) -> BatchPlan:
    """Returns the plan that fits `config` to the data and the devices.

    Args:
        config: The flags.
        train_size: The number of training examples.
        side: The shorter side of the model's input, which bounds the scales.
        device_count: The number of devices over all hosts.
        small_microbatches: Whether to make microbatches as small as the norm groups allow. On a CPU that is no
            slower, and memory does not grow with the batch size.
        stored_batch_size: The batch size that a stored run has used so far.
    """
    batch_size = stored_batch_size or _fit_batch_size(config, train_size, device_count)
    microbatch_size = batch_size // config.accumulate
    if microbatch_size % device_count:
        raise InputError(
            f"this run began with a batch size of {batch_size}, which is not divisible by {device_count} devices; "
            f"resume on a device count that divides {microbatch_size}, or choose another --workdir"
        )
    if microbatch_size < 2:
        raise InputError(
            f"batch_size={batch_size} / accumulate={config.accumulate} gives a microbatch size of {microbatch_size}; "
            "batch normalization requires at least 2"
        )
    divisors = (size for size in range(2, microbatch_size + 1) if microbatch_size % size == 0)
    group_size = min(divisors, key=lambda size: abs(math.log(size / config.norm_group_size)))
    keep_fractions = parse_fractions("keep_fractions", config.keep_fractions)
    step_counts = tuple(
        max(1, round(_get_epoch_value(keep_fractions, epoch, config.epochs) * (train_size // batch_size)))
        for epoch in range(config.epochs)
    )
    if config.period_steps and config.period_steps >= (total_steps := sum(step_counts)):
        raise InputError(f"--period_steps={config.period_steps} must be less than the run's {total_steps} steps")
    min_scale = min(1, _MIN_SCALED_SIDE / side)
    return BatchPlan(
        train_size=train_size,
        batch_size=batch_size,
        norm_group_size=group_size,
        device_count=device_count,
        microbatch_count=batch_size // math.lcm(group_size, device_count) if small_microbatches else config.accumulate,
        epoch_step_counts=step_counts,
        period_steps=config.period_steps,
        scales=tuple(max(scale, min_scale) for scale in parse_fractions("scales", config.scales)),
    )


def _get_epoch_value(values: Sequence[float], epoch: int, epoch_count: int) -> float:
    """Spreads `values` evenly over the epochs, so that the last epoch has the last value."""
    return values[((epoch + 1) * len(values) - 1) // epoch_count]


def _fit_batch_size(config: BatchConfig, train_size: int, device_count: int) -> int:
    """Returns `--batch_size`, rounded up to a multiple of the shard count and limited to `train_size`."""
    batch_size, shard_count = config.batch_size, device_count * config.accumulate
    if batch_size % config.accumulate:
        raise InputError(f"--batch_size={batch_size} is not divisible by --accumulate={config.accumulate}")
    if batch_size % shard_count:
        # A multiple of 64, if one is near, gives the same run on 8, 16, 32 and 64 devices.
        coarse_size, fine_size = (
            batch_size + -batch_size % multiple for multiple in (math.lcm(64, shard_count), shard_count)
        )
        batch_size = coarse_size if coarse_size <= _MAX_BATCH_GROWTH * batch_size else fine_size
    if batch_size <= train_size:
        return batch_size
    # Rounding down to a multiple of 8, if possible, gives the same batch size on 1, 2, 4 and 8 devices.
    for multiple in (math.lcm(8 * config.accumulate, shard_count), shard_count):
        if multiple <= train_size:
            return train_size - train_size % multiple
    accumulation = f" × --accumulate={config.accumulate}" if config.accumulate > 1 else ""
    raise InputError(f"{train_size} training examples are too few for {device_count} devices{accumulation}")
