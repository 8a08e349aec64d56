"""Starts the job on one worker over ssh, and follows its log."""

import re

from tpu_cloud import Instance
from tpu_shell import STDOUT_FD, log_info, run_command, write_line

# Polling is idempotent: nohup detaches the job from the ssh connection, and flock prevents a second instance.
POLL_SCRIPT = (
    "touch log; nohup flock -n lock sh job.sh >>log 2>&1 </dev/null & "
    'echo "status=$(cat status 2>/dev/null)"; tail -c +{first_byte} log'
)


class WorkerMonitor:
    """Tails the job's log on one worker and records the job's `exit_status`, which is None while it runs."""

    def __init__(self, tpu: Instance, worker: int) -> None:
        self._tpu, self._worker = tpu, worker
        self._line_prefix = f"[{worker}] " if tpu.spec.host_count > 1 else ""
        self._log_offset = 0  # in bytes
        self.exit_status: int | None = None

    def poll(self) -> bool:
        """Starts the job unless it has started, prints its new log lines, and returns whether the worker responded."""
        script = POLL_SCRIPT.format(first_byte=self._log_offset + 1)
        result = run_command(self._tpu.make_ssh_command(self._worker, script), timeout_seconds=120)
        match = re.search(rb"^status=(\d*)\n(.*)", result.stdout, re.MULTILINE | re.DOTALL)
        if not (result.succeeded and match):
            log_info(f"no response from worker {self._worker}: {result.error_message}")
            return False
        exit_status, new_output = match.groups()
        self.exit_status = int(exit_status) if exit_status else None
        if not exit_status:
            new_output = new_output[: new_output.rfind(b"\n") + 1]
        self._log_offset += len(new_output)
        for line in new_output.decode(errors="replace").splitlines():
            write_line(STDOUT_FD, self._line_prefix + line)
        return True
