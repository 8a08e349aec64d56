"""Builds benchmark cases in worker processes, so that they compile in parallel and are then timed one at a time."""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness import BenchmarkCase

type CaseBuilder = Callable[[], list[BenchmarkCase]]  # must be picklable

# A request runs for at least this long, so that the round trip to the worker is negligible.
_MIN_REQUEST_SECONDS = 0.1


class WorkerError(Exception):
    """A worker exited, or did not build its cases before the deadline."""


class Worker:
    """A subprocess that calls `builder`, warms up its cases, and then runs them on request."""

    def __init__(self, builder: CaseBuilder) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_cases, args=(builder, child_connection))
        self._process.start()
        child_connection.close()

    def wait_for_cases(self, deadline: float) -> list[BenchmarkCase]:
        """Returns proxies of the worker's cases, or raises `WorkerError`. `deadline` is a `time.monotonic` value."""
        if not self._connection.poll(max(0, deadline - time.monotonic())):
            self.close()
            raise WorkerError("compilation timed out")
        cases = self._receive_message()
        return [case._replace(run=functools.partial(self._run_case, index)) for index, case in enumerate(cases)]

    def close(self) -> None:
        """Kills the subprocess and waits for it to exit."""
        self._process.kill()
        self._process.join()

    def _run_case(self, index: int) -> int:
        self._connection.send(index)
        return self._receive_message()

    def _receive_message(self) -> Any:
        try:
            return self._connection.recv()
        except EOFError as error:
            self._process.join()
            raise WorkerError(f"the worker exited with status {self._process.exitcode}") from error


@contextlib.contextmanager
def start_workers(builders: Sequence[CaseBuilder]) -> Iterator[list[Worker]]:
    """Yields one running worker per builder, and kills them all when the context exits."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Worker(builder))) for builder in builders]


def _serve_cases(builder: CaseBuilder, connection: Connection) -> None:
    cases = builder()
    for case in cases:
        case.run()
    connection.send([case._replace(run=None) for case in cases])
    while True:
        run = cases[connection.recv()].run
        example_count, deadline = 0, time.perf_counter() + _MIN_REQUEST_SECONDS
        while time.perf_counter() < deadline:
            example_count += run()
        connection.send(example_count)
