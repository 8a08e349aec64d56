"""Finds what would fail on the TPU before one is requested. Every failure is a `LaunchError` with status 2."""

import argparse
import json
import shutil
import sys
import tarfile
from pathlib import Path

from tpu_cloud import TPU_TYPES
from tpu_data import DATA_DIRECTORY, StoragePlan, plan_storage
from tpu_job import INPUT_FILE_FLAGS, LAST_OUTPUT_FILENAMES, Job
from tpu_shell import LaunchError, log_info, run_command, run_required_command

_MIN_GCLOUD_VERSION = 483  # the first with `instances create --max-run-duration`
_MAX_CHECKED_DATASET_BYTES = 2 * 10**9


def check_gcloud(options: argparse.Namespace) -> None:
    """Checks gcloud's version, its login and the bucket."""
    if not shutil.which("gcloud"):
        raise LaunchError("gcloud is not on the PATH; install the Google Cloud CLI", exit_status=2)
    output = run_required_command(["gcloud", "version", "--format=json"], "cannot run gcloud")
    version = json.loads(output)["Google Cloud SDK"]
    if (major_version := version.partition(".")[0]).isdecimal() and int(major_version) < _MIN_GCLOUD_VERSION:
        raise LaunchError(f"gcloud {version} is too old; update it to {_MIN_GCLOUD_VERSION} or later", exit_status=2)
    bucket_url = "/".join(options.bucket.split("/")[:3])
    command = ["gcloud", "storage", "ls", bucket_url, f"--project={options.project}"]
    run_required_command(command, f"cannot read --bucket={options.bucket}")


def fetch_service_account(project: str) -> str:
    """Returns the address of the project's default service account."""
    command = ["gcloud", "compute", "project-info", "describe", "--format=value(defaultServiceAccount)"]
    return run_required_command(
        [*command, f"--project={project}", "--quiet"], f"cannot use --project={project}"
    ).strip()


def is_complete(job: Job, project: str) -> bool:
    """Returns whether the job has finished. With an explicit `--workdir` its flags may differ, so it always runs."""
    if job.flag_values.get("--workdir") == job.directories["--workdir"]:
        return False
    url = f"{job.directories['--workdir']}/{LAST_OUTPUT_FILENAMES[job.command]}"
    return run_command(["gcloud", "storage", "ls", url, f"--project={project}"], timeout_seconds=120).succeeded


def check_storage(job: Job, tpu_type: str) -> StoragePlan:
    """Returns the storage that the measured dataset of `job` needs, if `tpu_type` can have it."""
    tpu_class, spec = TPU_TYPES[tpu_type]
    plan = plan_storage(job.dataset, job.flag_values, spec.memory_gb) if job.dataset else StoragePlan()
    if plan.disk_gb > tpu_class.max_disk_gb:
        raise LaunchError(
            f"the dataset needs a disk of {plan.disk_gb} GB on each worker, but --tpu={tpu_type} has "
            f"{tpu_class.max_disk_gb} GB; use a single-host v5p or v6e, a type with more memory, or "
            "--crop=random_resized, which stores no decoded copy",
            exit_status=2,
        )
    return plan


def check_job(job: Job, options: argparse.Namespace, archive_path: Path) -> None:
    """Runs tpu_check_job.py in a copy of what the workers receive, which it extracts beside `archive_path`."""
    checkout = archive_path.with_name("checkout")
    with tarfile.open(archive_path) as archive:
        archive.extractall(checkout, filter="tar")
    # The check reads no bucket, so it needs neither the extra `gcs` nor application credentials.
    remote_inputs = {
        name: url for name, url in job.flag_values.items() if name in INPUT_FILE_FLAGS and url.startswith("gs://")
    }
    flags = [flag for flag in job.user_flags if flag.partition("=")[0] not in job.directories]
    for name, url in remote_inputs.items():
        run_required_command(
            ["gcloud", "storage", "ls", url, f"--project={options.project}"], f"cannot read {name}={url}"
        )
    loads_data = not remote_inputs
    if job.dataset:
        flags += job.dataset.flags
        loads_data &= job.dataset.byte_count <= _MAX_CHECKED_DATASET_BYTES
        if loads_data:
            (checkout / job.dataset.directory).mkdir(parents=True)
            run_required_command(job.dataset.make_copy_command(options.project), "cannot copy --dataset", checkout)
            flags.append(f"--data_dir={DATA_DIRECTORY}")  # so that the decoded copy is temporary too
    log_info("checking the flags and the data" if loads_data else "checking the flags, without loading the data")
    device_count = TPU_TYPES[options.tpu][1].device_count if loads_data else 0
    command = [sys.executable, "-m", "experiments.tpu_check_job", job.command, str(device_count), *flags]
    run_required_command(command, "the job would fail on the TPU (--skip_check skips this check)", checkout)
