"""Builds what the workers receive: the command's flags, the job script and an archive of the checkout."""

import argparse
import hashlib
import os
import re
import shlex
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

from tpu_cloud import TPU_TYPES
from tpu_data import BucketDataset, StoragePlan, locate_dataset
from tpu_shell import LaunchError, run_required_command

UPLOAD_FILENAMES = ["checkout.tar.gz", "job.sh"]
INPUT_FILE_FLAGS = ("--model", "--train_labels", "--human_votes", "--teacher")
LAST_OUTPUT_FILENAMES = {"main": "result.json", "compare": "report.html"}  # by command

_CHECKOUT_ROOT = Path(__file__).resolve().parents[1]
_JOB_SCRIPT = """\
[ -e status ] && exit
(
  # Setup errors exit with status 1, because uv's status 2 would be read as the trainer's.
  {setup} || exit 1
  PYTHONUNBUFFERED=1 ~/venv/bin/python -m jaxls.{command} {flags}
)
echo $? >status
"""


class Job(NamedTuple):
    """The command that every worker runs."""

    command: str  # "main" or "compare"
    user_flags: list[str]  # with every flag file expanded
    directories: dict[str, str]  # the gs:// paths of --workdir, --data_dir and --compilation_cache
    is_distributed: bool
    dataset: BucketDataset | None

    @property
    def flag_values(self) -> dict[str, str]:
        """The last value of each of `user_flags`."""
        return dict(flag.partition("=")[::2] for flag in self.user_flags)

    def make_script(self, storage: StoragePlan, project: str) -> str:
        """Returns the shell script that installs the checkout, copies the data, trains, and records the exit status."""
        extras = "tpu,tfds" if self.dataset and self.dataset.is_tfds else "tpu"
        setup = [
            "mkdir -p checkout && tar -xzf checkout.tar.gz -C checkout && cd checkout",
            'curl -LsSf --retry 5 https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$HOME/uv" sh',
            "~/uv/uv venv --quiet --allow-existing ~/venv",
            f"~/uv/uv pip install --quiet --python ~/venv/bin/python '.[{extras}]'",
        ]
        flags = [*self.user_flags, *map("=".join, self.directories.items())]
        if self.dataset:
            directory = shlex.quote(self.dataset.directory)
            setup.append(f"mkdir -p {directory}")
            if storage.tmpfs_gb:
                setup.append(f"sudo mount -t tmpfs -o size={storage.tmpfs_gb}g tmpfs {directory}")
            setup.append(shlex.join(self.dataset.make_copy_command(project)))
            flags += self.dataset.flags
        flags += ["--accelerator=tpu", "--distributed" if self.is_distributed else "--nodistributed"]
        return _JOB_SCRIPT.format(setup=" &&\n    ".join(setup), command=self.command, flags=shlex.join(flags))


def create_job(options: argparse.Namespace) -> Job:
    """Returns the job that `options` describe. It runs no command, so the size of its dataset is not yet known."""
    flags = _expand_flag_files([*([f"--flagfile={options.flagfile}"] if options.flagfile else []), *options.flags])
    for flag in flags:
        if not (re.match(r"--\w", flag) and flag.isprintable()):
            raise LaunchError(f"a trainer flag must be --flag=value on one line, not {flag!r}", exit_status=2)
    flag_values = dict(flag.partition("=")[::2] for flag in flags)
    for name in ("--dataset", *INPUT_FILE_FLAGS):
        if flag_values.get(name, "").startswith(("/", "~")):
            raise LaunchError(
                f"{name}={flag_values[name]} does not exist on the workers; use a path relative to the checkout's root"
                + ("" if name == "--model" else ", or a gs:// path"),
                exit_status=2,
            )
    stem = re.sub(r"[^\w-]", "_", Path(options.flagfile or "run").stem, flags=re.ASCII)
    prefix = "compare-" if options.command == "compare" else ""
    run_name = f"{prefix}{stem}-{hashlib.sha256(shlex.join(flags).encode()).hexdigest()[:8]}"
    # A worker's disk is deleted with the worker, so these directories must be in a bucket.
    default_paths = {"--workdir": f"runs/{run_name}", "--data_dir": "data", "--compilation_cache": "cache"}
    directories = {
        name: flag_values[name] if flag_values.get(name, "").startswith("gs://") else f"{options.bucket}/{path}"
        for name, path in default_paths.items()
    }
    dataset = locate_dataset(flag_values.get("--dataset", ""), directories["--data_dir"])
    return Job(options.command, flags, directories, TPU_TYPES[options.tpu][1].host_count > 1, dataset)


def _expand_flag_files(arguments: list[str]) -> list[str]:
    """Calls the checkout's flag file parser, which imports only the standard library."""
    sys.path.insert(0, str(_CHECKOUT_ROOT))
    from jaxls.cli.flag_files import expand_flag_files

    try:
        return list(expand_flag_files(arguments))
    except (ValueError, OSError) as error:
        raise LaunchError(str(error), exit_status=2) from error


def archive_checkout(archive_path: Path) -> None:
    """Writes the working tree to `archive_path` as a .tar.gz, with untracked files but without ignored ones."""
    command = ["git", "-C", str(_CHECKOUT_ROOT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = run_required_command(command, f"cannot list the files of {_CHECKOUT_ROOT}").split("\0")
    with tarfile.open(archive_path, "w:gz") as archive:
        for path in sorted(set(paths) - {""}):
            if os.path.lexists(_CHECKOUT_ROOT / path):
                archive.add(_CHECKOUT_ROOT / path, path, recursive=False)
