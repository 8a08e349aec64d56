"""Builds, but does not run, the gcloud commands for the two APIs that provision a spot TPU.

Multi-host slices are queued resources. Compute Engine's alternative, an instance group in bulk mode, is documented only
for reservations and flex-start, and waits for capacity without a time limit.
"""

import enum
import math
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, override

from tpu_deletion_task import DeletionTask
from tpu_shell import Command

STOCKOUT_PATTERN = re.compile(
    r"POOL_EXHAUSTED|stockout|enough resources|(no more|insufficient) capacity", re.IGNORECASE
)

_SSH_FLAGS = ["--ssh-flag=-oConnectTimeout=30", "--ssh-flag=-oServerAliveInterval=15"]
_EXPIRY_MARGIN_SECONDS = 600  # a running launcher reaches its deadline before Google deletes the TPU
_RETRYABLE_RPC_CODES = (4, 10, 13, 14)  # DEADLINE_EXCEEDED, ABORTED, INTERNAL, UNAVAILABLE


class TpuState(enum.Enum):
    """The state of a TPU across all of its hosts."""

    UNKNOWN = enum.auto()  # the query failed
    PENDING = enum.auto()
    READY = enum.auto()
    TERMINATED = enum.auto()
    NO_CAPACITY = enum.auto()
    FAILED = enum.auto()  # because of an error in Google's service
    REJECTED = enum.auto()  # the same request would fail again


class TpuStatus(NamedTuple):
    """A TPU's state, and the error that caused it, if any."""

    state: TpuState
    error_message: str = ""


class TpuSpec(NamedTuple):
    """The hardware and OS image of one value of `--tpu`."""

    machine_type: str  # for a queued resource, the accelerator type
    image: str  # an image family, or for a queued resource a runtime version
    device_count: int  # as JAX counts them, over all hosts
    memory_gb: int  # of each host
    host_count: int = 1


@dataclass
class Instance:
    """A single-host TPU VM of v5p or later. Its name is random, so deleting it cannot affect another user's TPU."""

    spec: TpuSpec
    project: str
    zone: str
    deadline: float  # the launcher's, in seconds since the epoch
    disk_gb: int
    service_account: str  # the project's default, which the workers run as
    name: str = field(default_factory=lambda: f"jaxls-{secrets.token_hex(8)}")

    max_disk_gb = 65_536
    max_hours = 2400  # Google's limit is 120 days

    @property
    def expiry_time(self) -> float:
        """The time at which Google deletes the TPU, even if the launcher has exited."""
        return self.deadline + _EXPIRY_MARGIN_SECONDS

    @property
    def deletion_task(self) -> DeletionTask | None:
        """The task that enforces `expiry_time`, if the API does not. It must be created before the TPU."""
        return None

    def make_availability_command(self) -> Command:
        """Returns a command that fails unless the API is enabled and the zone offers this TPU type."""
        return self._make_command("machine-types describe", self.spec.machine_type)

    def make_create_command(self) -> Command:
        """Returns the command that requests the TPU. Without capacity, a spot instance fails and does not wait."""
        return self._make_command(
            "instances create",
            self.name,
            f"--machine-type={self.spec.machine_type}",
            *(["--threads-per-core=1"] if self.spec.machine_type == "ct6e-standard-8t" else []),  # Google requires it
            f"--image-family={self.spec.image}",
            "--image-project=ubuntu-os-accelerator-images",
            f"--boot-disk-size={self.disk_gb}GB",
            "--provisioning-model=SPOT",
            "--maintenance-policy=TERMINATE",
            "--scopes=cloud-platform",  # the default scopes cannot write to a bucket
            "--instance-termination-action=DELETE",
            f"--max-run-duration={_format_duration_until(self.expiry_time)}",
        )

    def make_delete_command(self) -> Command:
        """Returns the command that deletes the TPU."""
        return self._make_command("instances delete", self.name)

    def make_describe_command(self) -> Command:
        """Returns the command whose JSON `parse_description` reads. Unlike it, `list` exits 0 if a request fails."""
        return self._make_command("instances describe", self.name, "--format=json(status)")

    def parse_description(self, description: dict[str, Any]) -> TpuStatus:
        """Returns the status of a TPU that exists."""
        if description.get("status") in ("STOPPING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED"):
            return TpuStatus(TpuState.TERMINATED)
        return TpuStatus(TpuState.READY if description.get("status") == "RUNNING" else TpuState.PENDING)

    def make_scp_command(self, worker: int, paths: list[str]) -> Command:
        """Returns the command that copies the local `paths` to the home directory of `worker`."""
        return self._make_command("scp", *paths, f"{self.name}:")

    def make_ssh_command(self, worker: int, script: str) -> Command:
        """Returns the command that runs the shell `script` on `worker`."""
        return self._make_command("ssh", self.name, *_SSH_FLAGS, f"--command={script}")

    def _make_command(self, subcommand: str, *arguments: str) -> Command:
        location_flags = [f"--zone={self.zone}", f"--project={self.project}"]
        return ["gcloud", "compute", *subcommand.split(), *arguments, *location_flags, "--quiet"]


class QueuedResource(Instance):
    """A request to the Cloud TPU API, for v5e and for multi-host slices. It waits in a queue for capacity."""

    max_disk_gb = 100  # gcloud has no flag for it
    max_hours = 700  # Cloud Tasks schedules at most 30 days ahead

    @property
    @override
    def deletion_task(self) -> DeletionTask:
        path = f"projects/{self.project}/locations/{self.zone}/queuedResources/{self.name}"
        return DeletionTask(
            self.name, self.project, self.service_account, f"https://tpu.googleapis.com/v2/{path}?force=true"
        )

    @override
    def make_availability_command(self) -> Command:
        return self._make_command("tpus accelerator-types describe", self.spec.machine_type)

    @override
    def make_create_command(self) -> Command:
        return self._make_command(
            "tpus queued-resources create",
            self.name,
            f"--node-id={self.name}",
            f"--accelerator-type={self.spec.machine_type}",
            f"--runtime-version={self.spec.image}",
            "--spot",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            f"--valid-until-duration={_format_duration_until(self.deadline)}",
        )

    @override
    def make_delete_command(self) -> Command:
        return self._make_command("tpus queued-resources delete", self.name, "--force")

    @override
    def make_describe_command(self) -> Command:
        return self._make_command("tpus queued-resources describe", self.name, "--format=json(state)")

    @override
    def parse_description(self, description: dict[str, Any]) -> TpuStatus:
        state = description.get("state", {})
        if state.get("state") == "FAILED":
            error = state.get("failedData", {}).get("error", {})
            message = error.get("message", "Google gave no reason")
            if STOCKOUT_PATTERN.search(message):
                return TpuStatus(TpuState.NO_CAPACITY, message)
            return TpuStatus(
                TpuState.FAILED if error.get("code") in _RETRYABLE_RPC_CODES else TpuState.REJECTED, message
            )
        if state.get("state") in ("SUSPENDING", "SUSPENDED", "DELETING"):
            return TpuStatus(TpuState.TERMINATED)
        return TpuStatus(TpuState.READY if state.get("state") == "ACTIVE" else TpuState.PENDING)

    @override
    def make_scp_command(self, worker: int, paths: list[str]) -> Command:
        return self._make_command("tpus tpu-vm scp", *paths, f"{self.name}:", f"--worker={worker}")

    @override
    def make_ssh_command(self, worker: int, script: str) -> Command:
        flags = [f"--worker={worker}", *_SSH_FLAGS, f"--command={script}"]
        return self._make_command("tpus tpu-vm ssh", self.name, *flags)


def _format_duration_until(end_time: float) -> str:
    """The unit is seconds, because gcloud's ISO 8601 parser can read "m" as months."""
    return f"{max(60, math.ceil(end_time - time.time()))}s"


_V5E_RUNTIME, _V5P_RUNTIME, _V6E_RUNTIME = "v2-alpha-tpuv5-lite", "v2-alpha-tpuv5", "v2-alpha-tpuv6e"
_IMAGE_FAMILY = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"

TPU_TYPES: dict[str, tuple[type[Instance], TpuSpec]] = {
    **{
        f"v5e-{size}": (QueuedResource, TpuSpec(f"v5litepod-{size}", _V5E_RUNTIME, size, 48 * size))
        for size in (1, 4, 8)
    },
    **{
        f"v5e-{size}": (QueuedResource, TpuSpec(f"v5litepod-{size}", _V5E_RUNTIME, size, 192, size // 4))
        for size in (16, 32, 64)
    },
    "v5p-8": (Instance, TpuSpec("ct5p-hightpu-4t", _IMAGE_FAMILY, 4, 448)),
    **{
        f"v5p-{size}": (QueuedResource, TpuSpec(f"v5p-{size}", _V5P_RUNTIME, size // 2, 448, size // 8))
        for size in (16, 32, 64)
    },
    **{
        f"v6e-{size}": (Instance, TpuSpec(f"ct6e-standard-{size}t", _IMAGE_FAMILY, size, memory_gb))
        for size, memory_gb in ((1, 176), (4, 720), (8, 1440))
    },
    **{
        f"v6e-{size}": (QueuedResource, TpuSpec(f"v6e-{size}", _V6E_RUNTIME, size, 720, size // 4))
        for size in (16, 32, 64)
    },
    "tpu7x-8": (Instance, TpuSpec("tpu7x-standard-4t", "ubuntu-accel-2404-amd64-tpu-tpu7x", 8, 960)),
}
