"""Schedules the deletion of a queued resource in Cloud Tasks, because the TPU API has no time limit for spot TPUs."""

import datetime
import json
import time
from typing import NamedTuple

from tpu_shell import Command, LaunchError, log_info, run_command, run_required_command

_QUEUE_NAME = "jaxls-tpu-deletion"
_QUEUE_LOCATION = "us-central1"  # a task can call the API for any zone, and not every TPU region has Cloud Tasks
# A deletion that is refused, as it is while the TPU is provisioning, is retried for over three days.
_QUEUE_RETRY_FLAGS = ["--max-attempts=1000", "--min-backoff=60s", "--max-backoff=300s"]
_MAX_PROBE_POLLS = 15
_RPC_NOT_FOUND = 5


class DeletionTask(NamedTuple):
    """An HTTP DELETE request to `url`, which Google sends as `service_account` and retries until it succeeds."""

    name: str
    project: str
    service_account: str
    url: str

    def make_create_command(self, schedule_time: float) -> Command:
        """Returns the command that schedules the request for `schedule_time`, in seconds since the epoch."""
        return self.make_command(
            "create-http-task",
            "--method=DELETE",
            f"--url={self.url}",
            f"--oauth-service-account-email={self.service_account}",
            f"--schedule-time={format_time(schedule_time)}",
        )

    def make_command(self, subcommand: str, *flags: str) -> Command:
        """Returns the `gcloud tasks` command for this task: "run" sends the request now, and "delete" cancels it."""
        return _make_tasks_command(self.project, subcommand, self.name, f"--queue={_QUEUE_NAME}", *flags)


def format_time(seconds: float) -> str:
    """Returns `seconds` since the epoch in RFC 3339."""
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def check_deletion_works(probe: DeletionTask, poll_seconds: float) -> None:
    """Creates the queue if necessary, and sends `probe`, whose TPU does not exist. It must get 404 and not 403."""
    description = "cannot schedule the TPU's deletion in Cloud Tasks"
    result = run_command(_make_tasks_command(probe.project, "queues", "describe", _QUEUE_NAME), timeout_seconds=120)
    is_new_queue = result.is_not_found
    if is_new_queue:
        log_info(f"creating the Cloud Tasks queue {_QUEUE_NAME}")
        command = _make_tasks_command(probe.project, "queues", "create", _QUEUE_NAME, *_QUEUE_RETRY_FLAGS)
        run_required_command(command, description)
    elif not result.succeeded:
        raise LaunchError(f"{description}: {result.error_message}", exit_status=2)
    for _ in range(_MAX_PROBE_POLLS if is_new_queue else 1):  # a new queue can take a minute to accept tasks
        if (result := run_command(probe.make_create_command(time.time()), timeout_seconds=120)).succeeded:
            break
        time.sleep(poll_seconds if is_new_queue else 0)
    else:
        raise LaunchError(f"{description}: {result.error_message}", exit_status=2)
    try:
        for _ in range(_MAX_PROBE_POLLS):
            task = json.loads(run_required_command(probe.make_command("describe", "--format=json"), description))
            if "responseTime" in (attempt := task.get("lastAttempt", {})):
                status = attempt.get("responseStatus", {})
                if status.get("code") == _RPC_NOT_FOUND:
                    return
                raise LaunchError(
                    f"{probe.service_account} cannot delete TPUs ({status.get('message')}); grant it roles/tpu.admin",
                    exit_status=2,
                )
            time.sleep(poll_seconds)
        raise LaunchError(f"{description}: the queue {_QUEUE_NAME} ran no task; is it paused?", exit_status=2)
    finally:
        run_command(probe.make_command("delete"), timeout_seconds=120)


def _make_tasks_command(project: str, *arguments: str) -> Command:
    return ["gcloud", "tasks", *arguments, f"--location={_QUEUE_LOCATION}", f"--project={project}", "--quiet"]
