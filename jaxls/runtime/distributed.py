"""Finds the devices, joins the other hosts, and keeps the hosts in step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxls.errors import InputError

_HEARTBEAT_TIMEOUT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """The flags of the same names."""

    distributed: bool = False
    coordinator: str | None = None
    process_count: int | None = None
    process_index: int | None = None


def is_primary_host() -> bool:
    """Whether this is the one host that writes logs and results."""
    return jax.process_index() == 0


def run_on_primary_host[**P](function: Callable[P, None]) -> Callable[P, None]:
    """A decorator: on other hosts, `function` does nothing."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> None:
        if is_primary_host():
            function(*arguments, **keywords)

    return wrapper


def gather_from_hosts(*values: float) -> np.ndarray:
    """Returns (hosts, len(values)) in float32, the primary host's row first. Every host must call it."""
    row = np.array(values, np.float32)
    return multihost_utils.process_allgather(row) if jax.process_count() > 1 else row[None]


def sync_hosts() -> None:
    """Returns when every host has called it."""
    gather_from_hosts(0)


def find_devices(accelerator: str) -> list[Any]:
    """Returns all hosts' devices of the platform `accelerator`, or of the default one for "auto"."""
    try:
        return jax.devices(None if accelerator == "auto" else accelerator)
    except RuntimeError as error:
        extra = {"gpu": "cuda"}.get(accelerator, accelerator)
        advice = f"; is the extra [{extra}] installed?" if extra in ("cuda", "tpu") else ""
        raise InputError(f"--accelerator={accelerator}, but JAX finds none ({error}){advice}") from error


def join_cluster(cluster: ClusterConfig) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, on which the loop saves
    explicit_arguments: dict[str, Any] = {
        "coordinator_address": cluster.coordinator,
        "coordinator_bind_address": cluster.coordinator,  # and not every interface
        "num_processes": cluster.process_count,
        "process_id": cluster.process_index,
        "cluster_detection_method": "deactivate",
    }
    if cluster.coordinator and not cluster.coordinator.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator={cluster.coordinator} must be HOST:PORT")
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=2 * _HEARTBEAT_TIMEOUT_SECONDS,
            **(explicit_arguments if cluster.coordinator else {}),
        )
    except (ValueError, RuntimeError) as error:
        advice = "" if cluster.coordinator else "; outside a TPU pod or Slurm, give --coordinator"
        raise InputError(f"cannot join the other hosts ({error}){advice}") from error
