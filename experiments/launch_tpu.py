"""Trains on a spot Cloud TPU, resumes after preemption, and deletes the TPU on exit. See docs/tpu.md."""

import argparse
import functools
import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import tpu_preflight
from tpu_cloud import TPU_TYPES, Instance
from tpu_data import StoragePlan, measure_dataset
from tpu_deletion_task import check_deletion_works
from tpu_job import LAST_OUTPUT_FILENAMES, UPLOAD_FILENAMES, Job, archive_checkout, create_job
from tpu_lifecycle import Launcher
from tpu_monitor import POLL_SCRIPT
from tpu_shell import STDOUT_FD, LaunchError, log_info, run_required_command, write_line


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(message, exit_status=2)


def parse_options() -> argparse.Namespace:
    """Returns the validated command-line options."""
    parser = _ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--command", choices=LAST_OUTPUT_FILENAMES, default="main", help="the jaxls command to run")
    parser.add_argument("--flagfile", help="the trainer's flag file, or a preset")
    parser.add_argument("--bucket", required=True, help="gs://BUCKET[/PREFIX], for runs, data and compilation cache")
    parser.add_argument("--project", required=True, help="the ID of the Google Cloud project")
    parser.add_argument("--zone", required=True, help="a zone that offers this TPU type, such as us-east5-a")
    parser.add_argument("--tpu", default="v6e-1", help=f"one of {', '.join(TPU_TYPES)} (default %(default)s)")
    parser.add_argument("--hours", type=float, default=6, help="timeout of the whole launch (default %(default)s)")
    parser.add_argument("--attempts", type=int, default=10, help="maximum number of TPUs to use (default %(default)s)")
    parser.add_argument("--poll_seconds", type=float, default=20, help="poll and retry interval (default %(default)s)")
    parser.add_argument("--skip_check", action="store_true", help="do not check the job locally, which needs JAX")
    parser.add_argument("--dry_run", action="store_true", help="print the commands without running them")
    parser.add_argument("flags", nargs="*", metavar="-- --flag=value", help="additional flags for the trainer")
    options = parser.parse_args()
    options.bucket = "gs://" + options.bucket.removeprefix("gs://").rstrip("/")
    max_hours = TPU_TYPES.get(options.tpu, (Instance,))[0].max_hours
    for name, is_valid, expected in [
        ("bucket", re.fullmatch(r"gs://[a-z0-9][a-z0-9._-]+(/.+)?", options.bucket), "gs://BUCKET[/PREFIX]"),
        ("project", re.fullmatch(r"[a-z][a-z0-9.:-]+", options.project), "a project ID"),
        ("zone", re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", options.zone), "a zone such as us-east5-a"),
        ("tpu", options.tpu in TPU_TYPES, f"one of {', '.join(TPU_TYPES)}"),
        ("hours", 0 < options.hours <= max_hours, f"above 0 and at most {max_hours}"),
        ("attempts", options.attempts >= 1, "at least 1"),
        ("poll_seconds", 0 < options.poll_seconds <= 600, "above 0 and at most 600"),
    ]:
        if not is_valid:
            raise LaunchError(f"--{name} must be {expected}, not {getattr(options, name)!r}", exit_status=2)
    return options


def make_tpu(options: argparse.Namespace, deadline: float, storage: StoragePlan, service_account: str) -> Instance:
    """Returns the command builder for a TPU with a new random name. It creates no cloud resource."""
    tpu_class, spec = TPU_TYPES[options.tpu]
    return tpu_class(spec, options.project, options.zone, deadline, storage.disk_gb, service_account)


def print_commands(options: argparse.Namespace, job: Job) -> None:
    """Prints the job script and the shell-quoted commands of one attempt, for `--dry_run`."""
    tpu = make_tpu(options, time.time() + options.hours * 3600, StoragePlan(), "DEFAULT_SERVICE_ACCOUNT")
    task, workers = tpu.deletion_task, range(tpu.spec.host_count)
    commands = [
        tpu.make_availability_command(),
        *([task.make_create_command(tpu.expiry_time)] if task else []),
        tpu.make_create_command(),
        tpu.make_describe_command(),
        *(tpu.make_scp_command(worker, UPLOAD_FILENAMES) for worker in workers),
        *(tpu.make_ssh_command(worker, POLL_SCRIPT.format(first_byte=1)) for worker in workers),
        tpu.make_delete_command(),
        *([task.make_command("delete")] if task else []),
    ]
    script = job.make_script(StoragePlan(), options.project)
    write_line(STDOUT_FD, "\n".join([f"cat >job.sh <<'EOF'\n{script}EOF", *map(shlex.join, commands)]))


def launch_job(options: argparse.Namespace, job: Job, upload_directory: Path) -> None:
    """Checks `job`, and then runs it on one TPU after another until it is complete."""
    service_account = tpu_preflight.fetch_service_account(options.project)
    probe = make_tpu(options, time.time(), StoragePlan(), service_account)
    run_required_command(probe.make_availability_command(), f"cannot use --tpu={options.tpu} in --zone={options.zone}")
    if job.dataset:
        job = job._replace(dataset=measure_dataset(job.dataset, options.project))
    storage = tpu_preflight.check_storage(job, options.tpu)
    archive_path, script_path = (upload_directory / name for name in UPLOAD_FILENAMES)
    archive_checkout(archive_path)
    script_path.write_bytes(os.fsencode(job.make_script(storage, options.project)))
    if not options.skip_check:
        tpu_preflight.check_job(job, options, archive_path)
    if probe.deletion_task:
        check_deletion_works(probe.deletion_task, options.poll_seconds)
    log_info(f"the workdir is {job.directories['--workdir']}")
    make_next_tpu = functools.partial(make_tpu, options, time.time() + options.hours * 3600, storage, service_account)
    Launcher(options, make_next_tpu, [str(archive_path), str(script_path)]).run()


def main() -> int:
    """Runs the launcher and returns its exit status."""
    try:
        options = parse_options()
        job = create_job(options)
        if options.dry_run:
            print_commands(options, job)
            return 0
        tpu_preflight.check_gcloud(options)
        if not tpu_preflight.is_complete(job, options.project):
            with tempfile.TemporaryDirectory() as upload_directory:
                launch_job(options, job, Path(upload_directory))
    except LaunchError as error:
        log_info(str(error))
        return error.exit_status
    except OSError as error:
        log_info(str(error))
        return 1
    except KeyboardInterrupt:  # raised only before `Launcher.run` installs its signal handlers
        return 130
    log_info(f"the run is complete; see {job.directories['--workdir']}/{LAST_OUTPUT_FILENAMES[job.command]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
