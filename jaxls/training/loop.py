"""The host's side of training: it dispatches compiled steps, runs callbacks, saves, and handles signals."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxls.data.loader import DataChunk, DataLoader
from jaxls.data.pruning import record_epoch
from jaxls.errors import DivergenceError, TrainingInterrupted
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import gather_from_hosts, is_primary_host
from jaxls.tracking.progress import Progress
from jaxls.tracking.tracker import EpochRecord
from jaxls.training.callbacks import Callback, EpochEnd
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.context import RunContext
from jaxls.training.state import MetricSums, TrainState

_MAX_DISPATCH_SECONDS = 5


def compute_dispatch_size(step_seconds: float) -> int:
    """Returns enough steps to amortize a dispatch, and few enough to handle a signal soon.

    On a CPU each dispatch has its working memory mapped afresh, which can take half as long as a step.
    """
    return max(1, min(max(16, int(0.5 / step_seconds)), int(_MAX_DISPATCH_SECONDS / step_seconds)))


class _HostDecisions(NamedTuple):
    dispatch_size: int
    should_save: bool
    signal_number: int  # 0 if there was none

    def agree(self) -> _HostDecisions:
        """All hosts must run the same collectives: use process 0's decisions, and stop if any process got a signal."""
        dispatch_sizes, save_flags, signal_numbers = gather_from_hosts(*self).T
        return _HostDecisions(int(dispatch_sizes[0]), bool(save_flags[0]), int(signal_numbers.max()))


class TrainingLoop:
    """Takes one run from `state` to its last step."""

    def __init__(
        self,
        steps: CompiledSteps,
        context: RunContext,
        state: TrainState,
        callbacks: Sequence[Callback],
        progress: Progress,
        profile_steps: int = 0,
    ) -> None:
        self._steps, self._plan, self._parallel = steps, steps.plan, steps.parallel
        self._context, self._callbacks, self._progress, self._profile_steps = (
            context,
            callbacks,
            progress,
            profile_steps,
        )
        self._state, self._step = state, int(state.step)
        self._signal_number = self._dispatch_count = 0
        self._dispatch_size = 1

    def run(self, loader: DataLoader) -> TrainState:
        """Returns the final state.

        Raises:
            DivergenceError: If the loss or the variables are not finite. Nothing more is saved.
            TrainingInterrupted: After SIGTERM or SIGINT. The state is saved.
        """
        if 0 < self._step < self._plan.total_steps:
            log_info(f"Resuming at step {self._step:,} of {self._plan.total_steps:,}.")
        self._progress.skip_steps(self._step)
        chunks = self._iterate_chunks(loader)
        with self._defer_signals(), contextlib.closing(chunks), contextlib.closing(self._context.checkpoints):
            while self._step < self._plan.total_steps:
                start_time = time.perf_counter()
                chunk = next(chunks)
                input_seconds = time.perf_counter() - start_time if self._dispatch_count else 0
                self._context.progress.seconds += input_seconds
                self._context.progress.input_seconds += input_seconds
                while self._step < chunk.end_step:
                    self._advance(chunk)
        return self._state

    def _iterate_chunks(self, loader: DataLoader) -> Generator[DataChunk]:
        """With pruning, the loader stops after each epoch, and continues from the state that the epoch has left."""
        while True:
            yield from loader.iterate_chunks(int(self._state.seed), self._step, _copy_to_host(self._state.pruning))

    def _advance(self, chunk: DataChunk) -> None:
        plan, checkpoints = self._plan, self._context.checkpoints
        is_profiled = self._dispatch_count == 1 and self._profile_steps
        step_count = self._profile_steps if is_profiled else self._dispatch_size
        period_end = plan.get_period_end(self._step)
        step_count = min(step_count, chunk.end_step - self._step, period_end - self._step)
        # An accelerator's host has the cores to compile all functions at once. A CPU's first step would wait for them.
        if self._dispatch_count == 0 and not self._parallel.on_cpu:
            self._compile_all(chunk)
        profile_path = os.fspath(self._context.workdir.profile)
        with jax.profiler.trace(profile_path) if is_profiled and is_primary_host() else contextlib.nullcontext():
            step_seconds = self._dispatch(chunk, step_count if self._steps.network.policy.use_loops else 1)
        if self._dispatch_count == 1:
            self._compile_all(chunk)
        if self._step == period_end:
            self._state = self._steps.end_period(self._state)
        if plan.locate_step(self._step)[1] == 0:
            self._end_epoch()

        decisions = _HostDecisions(
            compute_dispatch_size(step_seconds), checkpoints.should_save(self._step), self._signal_number
        ).agree()
        self._dispatch_size = decisions.dispatch_size
        if decisions.should_save or decisions.signal_number or self._step == plan.total_steps:
            self._save_checkpoint()
        if decisions.signal_number:
            raise TrainingInterrupted(decisions.signal_number, self._step)

    def _compile_all(self, chunk: DataChunk) -> None:
        for _ in self._steps.compile_all(self._state, chunk):
            if gather_from_hosts(self._signal_number).any():
                break

    def _dispatch(self, chunk: DataChunk, step_count: int) -> float:
        """Returns the seconds for each step, without compilation."""
        scale = self._plan.get_scale(self._plan.locate_step(self._step)[0])
        start_time = time.perf_counter() - self._parallel.compile_seconds
        self._state = self._steps.run_steps(self._state, chunk, step_count, scale)
        finite_step_count = int(self._state.finite_step_count)
        seconds = time.perf_counter() - self._parallel.compile_seconds - start_time
        self._step, self._dispatch_count = self._step + step_count, self._dispatch_count + 1
        if finite_step_count < self._step:
            raise DivergenceError(
                f"the loss is not finite at step {finite_step_count + 1:,}; try a lower --learning_rate"
            )
        self._context.progress.seconds += seconds
        self._progress.advance(step_count, seconds, step_count * self._plan.batch_size)
        return seconds / step_count

    def _end_epoch(self) -> None:
        epoch, stored = self._plan.locate_step(self._step)[0], self._context.progress
        record: EpochRecord = {"epoch": epoch, "step": self._step}
        for name, total in self._state.metric_sums._asdict().items():
            record[f"train_{name}"] = float(total) / self._plan.epoch_step_counts[epoch - 1]
        for callback in self._callbacks:
            record |= callback(EpochEnd(epoch, self._state, record)) or {}
        record |= {"seconds": stored.seconds, "input_seconds": stored.input_seconds}
        stored.history.append(record)
        stored.seconds = stored.input_seconds = 0
        self._context.tracker.log_metrics(record)
        self._state = self._state._replace(metric_sums=self._parallel.replicate(MetricSums()))
        if self._state.pruning is not None:
            pruning = record_epoch(*_copy_to_host((self._state.pruning, self._state.margins)))
            # Two donated arrays must not share a buffer, which a CPU device would take over from NumPy.
            pruning, margins = self._parallel.replicate((pruning, pruning.margin_totals.copy()))
            self._state = self._state._replace(pruning=pruning, margins=margins)

    def _save_checkpoint(self) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(_copy_to_host(self._state.variables))):
            raise DivergenceError(f"the weights are not finite after step {self._step:,}; try a lower --learning_rate")
        self._context.checkpoints.save(self._step, self._state, self._context.progress)

    @contextlib.contextmanager
    def _defer_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C wait for the current dispatch. A second Ctrl-C does not."""

        def record_signal(number: int, _: Any) -> None:
            if number == self._signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal_number = number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        with contextlib.ExitStack() as stack:
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
            yield


def _copy_to_host[Tree](tree: Tree) -> Tree:
    """Unlike `jax.device_get`, it takes no view of a CPU buffer, which would keep the next step from reusing it."""
    return jax.tree.map(np.array, tree)
