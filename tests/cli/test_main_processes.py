"""Runs in subprocesses: killed, joined as multiple hosts, and writing to a mock bucket, all on loopback."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import bucket
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from tiny import read_run

SAVE_EVERY_STEP = "--checkpoint_seconds=0"  # so that a kill most likely interrupts a save


@pytest.fixture
def start_process(flags):
    processes = []

    def start_process(*extra_flags, device_count, **environment_overrides):
        environment = (
            os.environ | environment_overrides | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}
        )
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
        command = [sys.executable, "-m", "jaxls.main", *flags, *extra_flags]
        log = Path(f"{len(processes)}.log")  # a full pipe would block one host while the test waits for the other
        with log.open("w") as output:
            processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        processes[-1].log = log
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def wait_for_success(process):
    assert process.wait(120) == 0, process.log.read_text()
    return process.log.read_text()


def wait_for_checkpoint(process, step):
    while not any(int(path.name) >= step for path in Path("run/checkpoints").glob("*[0-9]") if path.name.isdecimal()):
        assert process.poll() is None, process.log.read_text()
        time.sleep(0.01)


def start_hosts(start_process, *extra_flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster_flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--process_count=2", "--workdir=run"]
    return [
        start_process(*cluster_flags, f"--process_index={index}", *extra_flags, device_count=2) for index in range(2)
    ]


def assert_close_to_reference(workdir, reference_run):
    (result, history), (expected, expected_history) = read_run(workdir), read_run(reference_run)
    assert_allclose(*([record["train_loss"] for record in records] for records in (history, expected_history)), 1e-4)
    assert_allclose(result["test_nll"], expected["test_nll"], 1e-4)
    assert_allclose(*(np.load(Path(directory, "soft_labels.npy")) for directory in (workdir, reference_run)), atol=1e-4)


def test_resume_after_sigkill_matches_reference(start_process, reference_run):
    rng = random.Random(0)
    for step in (3, 15):
        process = start_process("--workdir=run", SAVE_EVERY_STEP, device_count=4)
        wait_for_checkpoint(process, step)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.wait()
    assert "Resuming" in wait_for_success(start_process("--workdir=run", device_count=4))
    (result, history), (expected, _) = read_run("run"), read_run(reference_run)
    assert result["params_sha256"] == expected["params_sha256"]
    assert [record["epoch"] for record in history] == [1, 2, 3]


@pytest.mark.slow
def test_resume_on_two_hosts_after_one_device_and_a_host_failure_matches_reference(start_process, reference_run):
    single_host = start_process("--workdir=run", SAVE_EVERY_STEP, device_count=1)
    wait_for_checkpoint(single_host, 2)
    single_host.terminate()
    assert single_host.wait(30) == 143

    primary_host, secondary_host = start_hosts(start_process, SAVE_EVERY_STEP)
    wait_for_checkpoint(primary_host, 10)
    secondary_host.kill()
    assert primary_host.wait(60) != 0

    secondary_log, primary_log = map(wait_for_success, reversed(start_hosts(start_process)))
    assert "Resuming" in primary_log
    assert "4 x cpu" in primary_log
    assert "accuracy" not in secondary_log
    assert_close_to_reference("run", reference_run)


@pytest.mark.slow
def test_pruning_on_two_hosts_matches_one_host(start_process):
    wait_for_success(start_process("--workdir=reference", "--keep_fractions=1,0.5,0.5", device_count=1))
    for host in start_hosts(start_process, "--keep_fractions=1,0.5,0.5"):
        wait_for_success(host)
    assert_close_to_reference("run", "reference")


@pytest.mark.slow
def test_resume_in_a_bucket_after_sigkill_matches_reference(start_process, reference_run):
    with bucket.serve_mock_bucket() as (objects, environment):
        path_flags = ["--workdir=gs://bucket/run", "--compilation_cache=gs://bucket/cache"]
        process = start_process(*path_flags, SAVE_EVERY_STEP, device_count=1, **environment)
        while "run/checkpoints/10/progress/metadata" not in objects:
            assert process.poll() is None, process.log.read_text()
            time.sleep(0.002)
        process.kill()
        assert "Resuming" in wait_for_success(start_process(*path_flags, device_count=1, **environment))
    assert_allclose(json.loads(objects["run/result.json"])["test_nll"], read_run(reference_run)[0]["test_nll"], 1e-4)
    assert [json.loads(line)["epoch"] for line in objects["run/metrics.jsonl"].splitlines()] == [1, 2, 3]
    assert len({name.split("/")[2] for name in objects if name.startswith("run/checkpoints/")}) == 3
    assert sum(name.startswith("run/tensorboard/events.") for name in objects) == 2  # one from each process
    assert any(name.startswith("cache/") for name in objects)
    assert not Path("gs:").exists()


@pytest.mark.slow
def test_compilation_cache_with_a_truncated_entry_rewrites_it(reference_run):
    command = [sys.executable, "-m", "jaxls.predict", f"--workdir={reference_run}", "image.png"]
    Image.new("RGB", (6, 6)).save("image.png")
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": "cache"}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    largest_path = max(Path("cache").glob("*-cache"), key=lambda path: path.stat().st_size)
    os.truncate(largest_path, 200)
    assert subprocess.run(command, env=environment, check=True, capture_output=True).stderr == b""
    assert largest_path.stat().st_size > 200
