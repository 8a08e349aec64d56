"""Provisions TPUs, monitors the training job on them, and deletes each TPU on every exit path."""

import argparse
import contextlib
import enum
import json
import queue
import shlex
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tpu_cloud import STOCKOUT_PATTERN, Instance, TpuState, TpuStatus
from tpu_deletion_task import format_time
from tpu_monitor import WorkerMonitor
from tpu_shell import LaunchError, log_info, run_command

_MAX_FAILED_ATTEMPTS = 3
_MAX_COMMAND_FAILURES = 30  # consecutive, of an upload, a poll or a deletion
# The trainer's exit statuses.
_INPUT_ERROR_STATUS, _TRANSIENT_ERROR_STATUS, _SIGTERM_STATUS = 2, 75, 128 + signal.SIGTERM
_DELETION_REFUSED_TEXT = "not supported when state is"  # PROVISIONING, which can last hours
_RESUME_HINT = "the same command resumes the run"


class AttemptResult(enum.Enum):
    """The result of an attempt to train on one TPU. The values are log messages."""

    COMPLETE = "the run is complete"
    NO_CAPACITY = "the zone has no capacity now"
    PREEMPTED = "the TPU was preempted"
    TRANSIENT_ERROR = "the trainer stopped on a transient storage or network error"
    SERVICE_ERROR = "Google could not provide the TPU"
    CRASHED = "the setup or the trainer crashed"
    UNREACHABLE = "a worker is unreachable over ssh"


_FAILURES = (AttemptResult.SERVICE_ERROR, AttemptResult.CRASHED, AttemptResult.UNREACHABLE)


class Launcher:
    """Provisions one TPU after another until the run is complete.

    Args:
        options: The command-line options.
        make_tpu: Returns a TPU with a new name, without creating it.
        upload_paths: The files that each worker receives.
    """

    def __init__(self, options: argparse.Namespace, make_tpu: Callable[[], Instance], upload_paths: list[str]) -> None:
        self._options, self._make_tpu, self._upload_paths = options, make_tpu, upload_paths
        self._deadline = make_tpu().deadline
        # Signals are deferred until `_sleep_or_abort`, so that none interrupts a create or delete command.
        self._pending_signals: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(self) -> None:
        """Returns when the run is complete. Raises `LaunchError` on a fatal error, a signal or an exceeded limit."""
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                signal.signal(signal_number, self._handle_signal)
        results: list[AttemptResult] = []
        while (result := self._run_attempt(self._make_tpu())) is not AttemptResult.COMPLETE:
            log_info(result.value)
            if result is not AttemptResult.NO_CAPACITY:
                results.append(result)
            if len(results) >= self._options.attempts or sum(map(results.count, _FAILURES)) >= _MAX_FAILED_ATTEMPTS:
                raise LaunchError(f"aborted after {len(results)} attempts; {_RESUME_HINT}")
            self._sleep_or_abort()

    def _run_attempt(self, tpu: Instance) -> AttemptResult:
        log_info(f"creating {tpu.name}, which Google deletes at {format_time(tpu.expiry_time)} if it still exists")
        if task := tpu.deletion_task:
            result = run_command(task.make_create_command(tpu.expiry_time), timeout_seconds=120)
            if not result.succeeded:
                raise LaunchError(f"cannot schedule the TPU's deletion, so none was requested: {result.error_message}")
        try:  # a create command that reports failure may have created the TPU
            if not (result := run_command(tpu.make_create_command())).succeeded:
                if STOCKOUT_PATTERN.search(result.error_message):
                    return AttemptResult.NO_CAPACITY
                raise LaunchError(f"cannot create --tpu={self._options.tpu}: {result.error_message}")
            self._sleep_or_abort(0)
            log_info("waiting for the TPU to start")
            while (status := _fetch_status(tpu)).state in (TpuState.PENDING, TpuState.UNKNOWN):
                self._sleep_or_abort()
            if result_before_start := self._classify_status(status):
                return result_before_start
            log_info("installing and training")
            return self._upload_files(tpu) or self._monitor_job(tpu)
        finally:
            self._delete_tpu(tpu)

    def _classify_status(self, status: TpuStatus) -> AttemptResult | None:
        """Returns how the attempt has ended, or `None` unless Google reports that the TPU is not running."""
        if status.state is TpuState.REJECTED:
            raise LaunchError(f"the request for --tpu={self._options.tpu} failed: {status.error_message}")
        if status.error_message:
            log_info(f"the request failed: {status.error_message}")
        return {
            TpuState.PENDING: AttemptResult.PREEMPTED,
            TpuState.TERMINATED: AttemptResult.PREEMPTED,
            TpuState.NO_CAPACITY: AttemptResult.NO_CAPACITY,
            TpuState.FAILED: AttemptResult.SERVICE_ERROR,
        }.get(status.state)

    def _upload_files(self, tpu: Instance) -> AttemptResult | None:
        """Returns None on success. Uploads are sequential, because the first may generate the user's ssh key."""
        for worker in range(tpu.spec.host_count):
            scp_command = tpu.make_scp_command(worker, self._upload_paths)
            for _ in range(_MAX_COMMAND_FAILURES):
                if (result := run_command(scp_command, timeout_seconds=300)).succeeded:
                    break
                if attempt_result := self._classify_status(_fetch_status(tpu)):
                    return attempt_result
                self._sleep_or_abort()
            else:
                log_info(result.error_message)
                return AttemptResult.UNREACHABLE
            self._sleep_or_abort(0)
        return None

    def _monitor_job(self, tpu: Instance) -> AttemptResult:
        monitors = [WorkerMonitor(tpu, worker) for worker in range(tpu.spec.host_count)]
        failed_poll_count = 0
        while failed_poll_count < _MAX_COMMAND_FAILURES:
            with ThreadPoolExecutor(len(monitors)) as pool:
                all_responded = all(list(pool.map(WorkerMonitor.poll, monitors)))
            exit_statuses = {monitor.exit_status for monitor in monitors}
            if exit_statuses == {0}:
                return AttemptResult.COMPLETE
            if exit_statuses - {0, None}:
                return self._classify_exit(tpu, exit_statuses)
            if all_responded:
                failed_poll_count = 0
            else:
                status = _fetch_status(tpu)
                if result := self._classify_status(status):
                    return result
                # If the query fails too, the launcher's machine may be offline, which does not affect the job.
                failed_poll_count += status.state is TpuState.READY
            self._sleep_or_abort()
        return AttemptResult.UNREACHABLE

    def _classify_exit(self, tpu: Instance, exit_statuses: set[int | None]) -> AttemptResult:
        """When one host stops, the others fail too, so a cause that permits a retry takes precedence."""
        if _SIGTERM_STATUS in exit_statuses:
            return AttemptResult.PREEMPTED
        if result := self._classify_status(_fetch_status(tpu)):
            return result
        if _TRANSIENT_ERROR_STATUS in exit_statuses:
            return AttemptResult.TRANSIENT_ERROR
        if _INPUT_ERROR_STATUS in exit_statuses:
            raise LaunchError("the trainer rejected its input or diverged; see its message above", exit_status=2)
        return AttemptResult.CRASHED

    def _delete_tpu(self, tpu: Instance) -> None:
        log_info("releasing the TPU")
        command, task = tpu.make_delete_command(), tpu.deletion_task
        failure_count, signal_count, is_waiting = 0, 0, False
        while not ((result := run_command(command)).succeeded or result.is_not_found):
            if not (failure_count or is_waiting):
                log_info(f"{result.error_message}\nretrying: {shlex.join(command)}")
                if task:  # from now on Google retries too, also if the launcher is killed
                    run_command(task.make_command("run"), timeout_seconds=120)
            if _DELETION_REFUSED_TEXT not in result.error_message:
                failure_count += 1
                if failure_count >= _MAX_COMMAND_FAILURES:
                    raise _make_not_released_error(tpu)
                time.sleep(self._options.poll_seconds)
                continue
            if not is_waiting:
                is_waiting, signal_count = True, self._pending_signals.qsize()
                log_info("waiting until it can be deleted, which can take hours; Ctrl-C leaves that to Cloud Tasks")
            time.sleep(self._options.poll_seconds)
            if self._pending_signals.qsize() > signal_count:
                raise _make_not_released_error(tpu)
        if task and not ((result := run_command(task.make_command("delete"))).succeeded or result.is_not_found):
            log_info(f"the TPU is released, but its deletion task remains: {result.error_message}")

    def _sleep_or_abort(self, seconds: float | None = None) -> None:
        """Sleeps `seconds` (default `--poll_seconds`). Raises `LaunchError` on a signal or after the deadline."""
        timeout_seconds = self._options.poll_seconds if seconds is None else seconds
        with contextlib.suppress(queue.Empty):
            received_signal = signal.Signals(self._pending_signals.get(timeout=timeout_seconds))
            raise LaunchError(f"stopped by {received_signal.name}; {_RESUME_HINT}", exit_status=128 + received_signal)
        if time.time() > self._deadline:
            raise LaunchError(f"timed out after --hours={self._options.hours:g}; {_RESUME_HINT}")

    def _handle_signal(self, signal_number: int, _: object) -> None:
        self._pending_signals.put(signal_number)
        log_info("stopping; please wait until the TPU is released")


def _fetch_status(tpu: Instance) -> TpuStatus:
    """The state is `TERMINATED` only if Google says so, or says that this very TPU does not exist."""
    result = run_command(tpu.make_describe_command(), timeout_seconds=120)
    if result.succeeded:
        with contextlib.suppress(ValueError):
            return tpu.parse_description(json.loads(result.stdout) or {})
    if result.is_not_found and tpu.name in result.error_message:
        return TpuStatus(TpuState.TERMINATED)
    log_info(f"cannot query the TPU: {result.error_message}")
    return TpuStatus(TpuState.UNKNOWN)


def _make_not_released_error(tpu: Instance) -> LaunchError:
    return LaunchError(
        f"THE TPU WAS NOT RELEASED AND MAY BE BILLED until Google deletes it, by {format_time(tpu.expiry_time)}. "
        f"To delete it sooner, run:\n{shlex.join(tpu.make_delete_command())}",
        exit_status=3,
    )
