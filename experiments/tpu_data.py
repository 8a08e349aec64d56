"""Finds a dataset in a bucket, and plans the memory and disk that each worker needs for its copy."""

import json
import math
import os
import posixpath
import re
from typing import NamedTuple

from tpu_shell import Command, LaunchError, run_command, run_required_command

DATA_DIRECTORY = "../data"  # relative to the checkout, on a worker

_SYSTEM_DISK_GB = 50
_MAX_MEMORY_FRACTION = 0.6
_FILE_OVERHEAD_BYTES = 4096
_DEFAULT_IMAGE_SIDE = 224
_FILE_EXPANSION_FACTOR = 4  # an estimate for extracting and decoding an archive, a table or an .npz file
_LISTING_PATTERN = re.compile(r"^ *(\d+) +\S+ +(gs://.*)$", re.MULTILINE)


class BucketDataset(NamedTuple):
    """A dataset that every worker copies from a bucket before it trains."""

    url: str
    directory: str  # that receives the copy
    is_tfds: bool = False
    is_file: bool = False
    byte_count: int = 0
    image_count: int = 0  # 0 if `is_file`

    @property
    def flags(self) -> list[str]:
        """The flags that direct the trainer to the copy."""
        if self.is_tfds:
            return [f"--data_dir={DATA_DIRECTORY}"]
        return [f"--dataset={self.directory}/{posixpath.basename(self.url)}"]

    def make_copy_command(self, project: str) -> Command:
        """Returns the command that copies the dataset into `directory`, which must exist."""
        if self.is_file:
            arguments = ["cp", self.url, f"{self.directory}/"]
        else:
            target = self.directory if self.is_tfds else f"{self.directory}/{posixpath.basename(self.url)}"
            arguments = ["rsync", "--recursive", self.url, target]
        return ["gcloud", "storage", *arguments, f"--project={project}", "--no-user-output-enabled"]


class StoragePlan(NamedTuple):
    """The storage of each worker."""

    disk_gb: int = _SYSTEM_DISK_GB
    tmpfs_gb: int = 0  # 0 keeps the dataset on the disk


def locate_dataset(dataset: str, data_dir: str) -> BucketDataset | None:
    """Returns where the value of `--dataset` is in a bucket, or `None` if it is built in or in the checkout."""
    if dataset.startswith("gs://"):
        url = dataset.rstrip("/")
        if re.search(r"[*?\[\]#]", url) or posixpath.basename(url) in (".", ".."):
            raise LaunchError(f"--dataset={dataset} must name one object or directory, without wildcards", 2)
        return BucketDataset(url, f"{DATA_DIRECTORY}/dataset")
    if not dataset.startswith("tfds:"):
        return None
    if not (match := re.fullmatch(r"tfds:(\w+(?:/\w[\w.+-]*)?)(?::(\d+\.\d+\.\d+))?", dataset, re.ASCII)):
        raise LaunchError(f"--dataset must be tfds:NAME[/CONFIG][:X.Y.Z], not {dataset!r}", exit_status=2)
    path = "/".join(filter(None, match.groups()))
    return BucketDataset(f"{data_dir.rstrip('/')}/{path}", f"{DATA_DIRECTORY}/{path}", is_tfds=True)


def measure_dataset(dataset: BucketDataset, project: str) -> BucketDataset:
    """Returns `dataset` with its size. Raises `LaunchError` if it is missing, or is not prepared for TFDS."""
    sizes = _list_objects(f"{dataset.url}/**", project)
    if dataset.is_tfds:
        image_count = _count_tfds_examples(dataset.url, list(sizes), project)
    else:
        image_count, sizes = len(sizes), sizes or _list_objects(dataset.url, project)
        if not sizes:
            raise LaunchError(f"--dataset={dataset.url} does not exist", exit_status=2)
    byte_count = sum(sizes.values()) + _FILE_OVERHEAD_BYTES * len(sizes)
    return dataset._replace(is_file=list(sizes) == [dataset.url], byte_count=byte_count, image_count=image_count)


def plan_storage(dataset: BucketDataset, flag_values: dict[str, str], memory_gb: int) -> StoragePlan:
    """Keeps the dataset in memory if it fits, because a boot disk is too slow to feed a TPU with random reads."""
    side_text = flag_values.get("--resize") or flag_values.get("--image_size", "")
    side = int(side_text) if side_text.isdecimal() else _DEFAULT_IMAGE_SIDE
    decoded_bytes = 0 if flag_values.get("--crop") == "random_resized" else 3 * side**2 * dataset.image_count
    decoded_bytes += _FILE_EXPANSION_FACTOR * dataset.byte_count if dataset.is_file else 0
    disk_gb, dataset_gb = _SYSTEM_DISK_GB + math.ceil(decoded_bytes / 2**30), math.ceil(dataset.byte_count / 2**30) + 1
    if dataset_gb <= _MAX_MEMORY_FRACTION * memory_gb:
        return StoragePlan(disk_gb, dataset_gb)
    return StoragePlan(disk_gb + dataset_gb)


def _list_objects(pattern: str, project: str) -> dict[str, int]:
    """Returns the size of each object that matches `pattern`, by URL."""
    result = run_command(["gcloud", "storage", "ls", "--long", pattern, f"--project={project}"])
    if not (result.succeeded or result.is_not_found):
        raise LaunchError(f"cannot list {pattern}: {result.error_message}", exit_status=2)
    return {url: int(size) for size, url in _LISTING_PATTERN.findall(os.fsdecode(result.stdout))}


def _count_tfds_examples(url: str, object_urls: list[str], project: str) -> int:
    """Returns the largest example count of the versions and configs under `url` that are in ArrayRecord format."""
    counts = []
    for info_url in (each for each in object_urls if each.endswith("/dataset_info.json") and "incomplete" not in each):
        command = ["gcloud", "storage", "cat", info_url, f"--project={project}"]
        try:
            info = json.loads(run_required_command(command, f"cannot read {info_url}"))
        except ValueError as error:
            raise LaunchError(f"{info_url} is damaged ({error})", exit_status=2) from error
        if info.get("fileFormat") == "array_record":
            counts.append(sum(int(length) for split in info["splits"] for length in split.get("shardLengths", [])))
    if not counts:
        raise LaunchError(
            f"{url} has no dataset in ArrayRecord format, and workers do not prepare one; "
            "prepare it on this machine and upload it, as docs/tpu.md shows",
            exit_status=2,
        )
    return max(counts)
