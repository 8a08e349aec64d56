"""A progress bar on a terminal, and plain lines anywhere else. Only the primary host shows either."""

import time

from tqdm import tqdm

from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import is_primary_host

_LINE_INTERVAL_SECONDS = 30


class Progress:
    """Over the steps of one run, or of all the runs of a comparison."""

    def __init__(self, total_steps: int, noun: str, *, show_epochs: bool = True) -> None:
        """`noun` is the unit of the throughput, such as "images"."""
        self._noun = noun
        self.prefix = ""
        self._total_steps, self._show_epochs = total_steps, show_epochs
        self._run_steps = self._skipped_steps = 0
        self._start_time: float | None = None
        self._last_line_time = time.monotonic()
        self._status = ""
        bar_format = "{percentage:3.0f}% |{bar}| {desc}"
        self._bar = tqdm(
            total=total_steps, bar_format=bar_format, disable=None if is_primary_host() else True, leave=False
        )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    @property
    def step(self) -> int:
        return self._run_steps + self._skipped_steps

    def skip_steps(self, step_count: int) -> None:
        """Counts steps that take no time: those before a restart, or after a run has diverged."""
        self._skipped_steps += step_count

    def advance(self, step_count: int, seconds: float, example_count: int) -> None:
        now = time.monotonic()
        self._run_steps += step_count
        # The rate is taken from the second call on, since compilation follows the first.
        if self._start_time is None and self._run_steps > step_count:
            self._start_time = now - self._run_steps * seconds / step_count
        step_seconds = seconds / step_count if self._start_time is None else (now - self._start_time) / self._run_steps
        remaining_time = tqdm.format_interval(step_seconds * (self._total_steps - self.step))
        self._status = f"{example_count / seconds:,.0f} {self._noun}/s, {remaining_time} left"
        line = f"{self.prefix}step {self.step}/{self._total_steps}, {self._status}"
        if not self._bar.disable:
            self._bar.n = self.step
            self._bar.set_description_str(line)
        elif now - self._last_line_time >= _LINE_INTERVAL_SECONDS:
            self._log_line(line)

    def log_epoch(self, summary: str) -> None:
        if self._show_epochs:
            self.log_summary(summary)

    def log_summary(self, summary: str) -> None:
        """Prints `summary`, with the rate and the remaining time if there is no bar to show them."""
        self._log_line(f"{summary}, {self._status}" if self._bar.disable and self._status else summary)

    def _log_line(self, line: str) -> None:
        self._last_line_time = time.monotonic()
        log_info(line)
