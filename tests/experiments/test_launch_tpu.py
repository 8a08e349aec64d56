"""Tests the TPU launcher against a mock gcloud, which runs the real worker scripts in local directories."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="the workers' scripts need Linux's flock")

ROOT = Path(__file__).parents[2]
REQUIRED_OPTIONS = ["--flagfile=ols.flags", "--bucket=gs://bucket", "--project=project", "--zone=us-east5-a"]
SYSTEM_TOOLS = [
    "cat",
    "cp",
    "find",
    "flock",
    "git",
    "gzip",
    "mkdir",
    "nohup",
    "rm",
    "sed",
    "sh",
    "sleep",
    "tail",
    "tar",
]
SYSTEM_TOOLS += ["touch"]

MOCK_SCRIPTS = {
    "gcloud": Path(__file__).with_name("mock_gcloud.sh").read_text(),
    "sudo": 'echo "$*" >>"$HOME/sudo_calls"',
    "curl": r"""echo 'mkdir -p "$UV_UNMANAGED_INSTALL" && cp "$MOCK_BIN/uv" "$UV_UNMANAGED_INSTALL"'""",
    "uv": r"""
echo "$*" >>"$HOME/uv_calls"
read -r name _ <"$MOCK_CLOUD/current"
[ "$SCENARIO" = preempt_in_install ] && : >"$MOCK_CLOUD/$name.preempted" && exit 1
[ "$SCENARIO" = install_error ] && exit 2
[ "$1" != venv ] || { mkdir -p "$HOME/venv/bin" && cp "$MOCK_BIN/python" "$HOME/venv/bin"; }
""",
    "python": r"""
printf '%s\n' "$@" >>"$HOME/python_arguments"
read -r name _ <"$MOCK_CLOUD/current"
echo "epoch 1"
case $SCENARIO in
  exit_*) exit "${SCENARIO#exit_}" ;;
  preempt_peer) : >"$MOCK_CLOUD/$name.preempted"; exit 1 ;;
  network_error) sleep 0.05 ;;
esac
printf "epoch 2"
""",
}


def copy_sources(checkout, *patterns):
    patterns += ("experiments/*tpu*.py", "jaxls/presets/*")
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        (checkout / path.parent.relative_to(ROOT)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, checkout / path.relative_to(ROOT))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Returns a minimal repository with the launcher. Its sibling bin/ is the whole PATH and has no real gcloud."""
    directory = tmp_path_factory.mktemp("launcher")
    bin_directory, checkout = directory / "bin", directory / "checkout"
    bin_directory.mkdir()
    for tool in SYSTEM_TOOLS:
        (bin_directory / tool).symlink_to(shutil.which(tool))
    for name, script in MOCK_SCRIPTS.items():
        (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (bin_directory / name).chmod(0o755)
    copy_sources(checkout, "jaxls/*.py", "jaxls/cli/*.py")
    (checkout / ".gitignore").write_text("secret\n__pycache__/\n")
    (checkout / "secret").touch()
    subprocess.run(["git", "init", "--quiet"], cwd=checkout, env={"PATH": str(bin_directory)}, check=True)
    return checkout


class MockCloud:
    """Runs the launcher against `MOCK_SCRIPTS` and reads the state that they keep in `directory`."""

    def __init__(self, checkout, directory):
        self.checkout, self.directory, self._bin_directory = checkout, directory, str(checkout.parent / "bin")
        for name in ("resources", "tasks", "gs/bucket"):
            (directory / name).mkdir(parents=True)
        (directory / "calls").touch()

    def run_launcher(self, *arguments, scenarios="ok", setup="", skip_check=True, stderr=subprocess.PIPE):
        (self.directory / "scenarios").write_text(f"{scenarios}\n")
        environment = {"PATH": self._bin_directory, "MOCK_BIN": self._bin_directory, "SETUP": setup}
        # -S disables site-packages, which checks that the launcher needs only the standard library and the checkout.
        command = [sys.executable, "-S", self.checkout / "experiments" / "launch_tpu.py"]
        return subprocess.run(
            [*command, *REQUIRED_OPTIONS, "--poll_seconds=0.001", *["--skip_check"] * skip_check, *arguments],
            env=environment | dict.fromkeys(("MOCK_CLOUD", "HOME", "TMPDIR"), str(self.directory)),
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            timeout=60,
        )

    def list_calls(self, substring=""):
        return [call for call in (self.directory / "calls").read_text().splitlines() if substring in call]

    def list_resources(self):
        return [path.name for path in (self.directory / "resources").iterdir()]

    def list_tasks(self):
        return [path.name for path in (self.directory / "tasks").iterdir()]

    def write_object(self, name, content="", size=None):
        """`size` makes a sparse file."""
        (path := self.directory / "gs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        os.truncate(path, size or len(content))

    def write_tfds_dataset(self, name, example_count, file_format="array_record"):
        info = {"fileFormat": file_format, "splits": [{"name": "train", "shardLengths": [str(example_count)]}]}
        self.write_object(f"bucket/data/{name}/dataset_info.json", json.dumps(info))

    def list_trainer_arguments(self):
        """Returns one list of arguments for each worker that started the trainer."""
        return [path.read_text().splitlines() for path in self.directory.glob("*/python_arguments")]


@pytest.fixture
def cloud(checkout, tmp_path):
    return MockCloud(checkout, tmp_path)


def test_launcher_single_host_uploads_checkout_and_quoted_flags(cloud):
    unsafe_flag = '--smoothing=it\'s $(touch injected) "{x}"; `touch injected`'
    (cloud.directory / "base.flags").write_text("--flagfile=ols.flags\n--seed 7  # comment\n")
    (cloud.directory / "my run.flags").write_text(
        "--flagfile=base.flags\n--workdir=local\n--data_dir=gs://other/data\n"
    )
    (cloud.directory / "resources" / "jaxls-other-user").touch()
    result = cloud.run_launcher("--flagfile=my run.flags", "--", unsafe_flag)
    assert (result.returncode, result.stdout) == (0, "epoch 1\nepoch 2\n")
    assert cloud.list_resources() == ["jaxls-other-user"]

    [arguments] = cloud.list_trainer_arguments()
    assert arguments[:2] == ["-m", "jaxls.main"]
    assert {"--seed=7", unsafe_flag, "--accelerator=tpu", "--nodistributed"} <= set(arguments)
    flag_values = dict(argument.partition("=")[::2] for argument in arguments)
    assert re.fullmatch(r"gs://bucket/runs/my_run-\w{8}", flag_values["--workdir"])
    assert (flag_values["--data_dir"], flag_values["--compilation_cache"]) == ("gs://other/data", "gs://bucket/cache")
    assert "--flagfile" not in flag_values

    [worker_home] = cloud.directory.glob("jaxls-*/")
    assert (worker_home / "uv_calls").read_text().endswith(" .[tpu]\n")
    assert {path.name for path in (worker_home / "checkout").iterdir()} == {".gitignore", "experiments", "jaxls"}


@pytest.mark.parametrize(("tpu", "worker_count"), [("v5p-16", 2), ("v6e-16", 4)])
def test_launcher_preempted_slice_resumes_on_every_worker(cloud, tpu, worker_count):
    result = cloud.run_launcher(f"--tpu={tpu}", scenarios="preempt_in_upload ok")
    assert (result.returncode, cloud.list_resources(), cloud.list_tasks()) == (0, [], [])
    assert [arguments[-1] for arguments in cloud.list_trainer_arguments()] == ["--distributed"] * worker_count
    assert result.stdout.count("epoch 2") == worker_count


def test_launcher_transient_failures_retries_with_same_flags(cloud):
    scenarios = "stockout preempt_in_install exit_143 stockout preempt_peer exit_1 exit_75 exit_75 api_error"
    result = cloud.run_launcher("--attempts=7", scenarios=scenarios)
    assert (result.returncode, cloud.list_resources(), len(cloud.list_calls(" create "))) == (0, [], 9)
    assert result.stderr.count("preempted") == 3
    first_arguments, *retry_arguments = cloud.list_trainer_arguments()
    assert retry_arguments == [first_arguments] * 5


def test_launcher_dropped_connection_does_not_restart_job(cloud):
    result = cloud.run_launcher(scenarios="network_error")
    assert (result.returncode, result.stdout, len(cloud.list_calls(" create "))) == (0, "epoch 1\nepoch 2\n", 1)
    assert "the network is down" in result.stderr
    assert cloud.list_trainer_arguments()[0].count("jaxls.main") == 1


@pytest.mark.parametrize(
    ("scenarios", "option", "expected_status", "expected_message"),
    [
        ("exit_2", "--attempts=9", 2, "rejected its input"),
        ("install_error exit_1 exit_139", "--attempts=9", 1, "aborted after 3 attempts"),
        ("preempt_in_upload preempt_in_upload", "--attempts=2", 1, "aborted after 2 attempts"),
        ("ssh_timeout", "--attempts=1", 1, "unreachable"),
        ("stockout", "--hours=1e-9", 1, "timed out after --hours=1e-09"),
        ("no_quota", "--tpu=v6e-16", 1, "Quota exceeded"),
        ("error_after_create", "--attempts=9", 1, "connection reset"),
        ("repeated_sigint", "--attempts=9", 128 + signal.SIGINT, "stopped by SIGINT"),
        ("SIGTERM", "--attempts=9", 128 + signal.SIGTERM, "stopped by SIGTERM"),
    ],
)
def test_launcher_fatal_error_deletes_tpu(cloud, scenarios, option, expected_status, expected_message):
    if scenarios == "repeated_sigint" and signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        pytest.skip("a background job ignores SIGINT")
    result = cloud.run_launcher(option, scenarios=scenarios)
    assert (result.returncode, cloud.list_resources()) == (expected_status, [])
    assert expected_message in result.stderr
    assert (cloud.directory / "scenarios").read_text() == "\n"
    assert result.stderr.count("creating jaxls-") == len(scenarios.split())


def test_launcher_sighup_with_closed_stderr_deletes_tpu(cloud):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may be running under nohup
    try:
        result = cloud.run_launcher(scenarios="SIGHUP", stderr=write_fd)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
        os.close(write_fd)
    assert (result.returncode, cloud.list_resources()) == (128 + signal.SIGHUP, [])
    assert len(cloud.list_calls(" delete ")) == 1


def test_launcher_failed_deletion_prints_warning_and_command(cloud):
    result = cloud.run_launcher(scenarios="delete_error")
    warning, command = result.stderr.splitlines()[-2:]
    assert result.returncode == 3
    assert "NOT RELEASED" in warning
    assert command == f"gcloud {cloud.list_calls(' delete ')[-1]}"


@pytest.mark.parametrize(
    ("scenario", "expected_status", "is_released"),
    [("provisioning", 128 + signal.SIGTERM, True), ("provisioning_abandoned", 3, False)],
)
def test_launcher_stopped_while_provisioning_has_google_retry_the_deletion(
    cloud, scenario, expected_status, is_released
):
    result = cloud.run_launcher("--tpu=v5e-4", scenarios=scenario)
    assert (result.returncode, len(cloud.list_calls("tasks run "))) == (expected_status, 1)
    assert len(cloud.list_resources()) == len(cloud.list_tasks()) == (0 if is_released else 1)


def test_launcher_failed_request_prints_its_error_and_retries_only_if_that_can_help(cloud):
    result = cloud.run_launcher("--tpu=v5e-4", scenarios="failed_capacity failed_internal failed_quota ok")
    assert (result.returncode, cloud.list_resources(), cloud.list_tasks()) == (1, [], [])
    assert re.search("(?s)no more capacity.*an internal error.*IN_USE_ADDRESSES limit\n$", result.stderr)
    assert "preempted" not in result.stderr


def test_launcher_killed_with_queued_request_leaves_limits_on_waiting_and_running(cloud):
    start_time = time.time()
    result = cloud.run_launcher("--tpu=v6e-16", "--hours=1", scenarios="SIGKILL")
    [create_call], [name] = cloud.list_calls("queued-resources create"), cloud.list_resources()
    assert result.returncode == -signal.SIGKILL
    assert 3500 < int(re.search(r"--valid-until-duration=(\d+)s", create_call)[1]) <= 3600
    task = dict(flag.partition("=")[::2] for flag in (cloud.directory / "tasks" / name).read_text().split())
    resource_path = f"projects/project/locations/us-east5-a/queuedResources/{name}"
    assert (task["--method"], task["--url"]) == ("DELETE", f"https://tpu.googleapis.com/v2/{resource_path}?force=true")
    assert datetime.fromisoformat(task["--schedule-time"]).timestamp() - start_time == pytest.approx(4200, abs=100)


def test_launcher_without_deletion_task_requests_no_tpu(cloud):
    result = cloud.run_launcher("--tpu=v5e-4", setup="task_error")
    assert (result.returncode, cloud.list_calls("queued-resources")) == (1, [])


def test_launcher_compare_runs_it_once(cloud):
    arguments = ["--command=compare", "--", "--methods=hard", "--methods=ols"]
    result = cloud.run_launcher(*arguments)
    [trainer_arguments] = cloud.list_trainer_arguments()
    assert {"jaxls.compare", "--methods=hard", "--methods=ols"} <= set(trainer_arguments)
    [report_path] = re.findall(r"see gs://(bucket/runs/compare-ols-\w{8}/report.html)", result.stderr)
    cloud.write_object(report_path)
    assert (cloud.run_launcher(*arguments).returncode, len(cloud.list_calls(" create "))) == (0, 1)


def test_launcher_tfds_dataset_installs_the_extra_and_copies_it_to_memory(cloud):
    cloud.write_tfds_dataset("birds/1.0.0", example_count=100_000)
    assert cloud.run_launcher("--", "--dataset=tfds:birds", "--resize=256", "--image_size=224").returncode == 0
    [worker_home], [arguments] = cloud.directory.glob("jaxls-*/"), cloud.list_trainer_arguments()
    assert (worker_home / "uv_calls").read_text().endswith(" .[tpu,tfds]\n")
    assert (worker_home / "sudo_calls").read_text() == "mount -t tmpfs -o size=2g tmpfs ../data/birds\n"
    assert (worker_home / "data/birds/1.0.0/dataset_info.json").exists()
    assert [flag for flag in arguments if flag.startswith("--data_dir")][-1] == "--data_dir=../data"
    assert "--boot-disk-size=69GB" in cloud.list_calls(" create ")[0]  # with 18.3 GiB of decoded images


@pytest.mark.parametrize(
    ("tpu", "expected_call", "expected_mount"), [("v6e-1", "--boot-disk-size=202GB", None), ("v6e-16", "", "size=152g")]
)
def test_launcher_dataset_of_imagenet_size_gets_enough_storage(cloud, tpu, expected_call, expected_mount):
    cloud.write_object("bucket/it's here/train/0.jpg", size=150 << 30)
    flags = ["--dataset=gs://bucket/it's here/", "--crop=random_resized"]
    assert cloud.run_launcher(f"--tpu={tpu}", "--", *flags, setup="skip_copy").returncode == 0
    assert expected_call in cloud.list_calls(" create jaxls-")[-1]
    mounts = {path.read_text().split()[4] for path in cloud.directory.glob("*/sudo_calls")}
    assert mounts == {expected_mount} - {None}
    assert "--dataset=../data/dataset/it's here" in cloud.list_trainer_arguments()[0]


def test_launcher_checks_the_job_on_a_copy_of_the_dataset_before_creating_a_tpu(cloud):
    cloud.write_object("bucket/tiny.npz")
    np.savez(cloud.directory / "gs/bucket/tiny.npz", x_train=np.arange(40.0).reshape(20, 2), y_train=np.arange(20) % 2)
    cloud.checkout = shutil.copytree(cloud.checkout, cloud.directory / "complete", copy_function=shutil.copy)
    copy_sources(cloud.checkout, "jaxls/**/*.py")
    arguments = ["--command=compare", "--flagfile=", "--tpu=v6e-32", "--", "--dataset=gs://bucket/tiny.npz"]
    result = cloud.run_launcher(*arguments, skip_check=False)
    assert (result.returncode, cloud.list_calls("create")) == (2, [])
    assert "training examples are too few for 32 devices" in result.stderr


@pytest.mark.parametrize(
    ("tpu", "expected_flags"),
    [
        ("v6e-8", "--machine-type=ct6e-standard-8t --threads-per-core=1 --provisioning-model=SPOT"),
        ("v5p-16", "--accelerator-type=v5p-16 --runtime-version=v2-alpha-tpuv5 --spot --force --worker=1"),
    ],
)
def test_launcher_dry_run_prints_quoted_commands_and_runs_none(cloud, tpu, expected_flags):
    result = cloud.run_launcher(f"--tpu={tpu}", "--dry_run", "--hours=1", "--bucket=bucket/it's; here/")
    job_script, commands = result.stdout.split("\nEOF\n")
    assert (result.returncode, cloud.list_calls()) == (0, [])
    assert "--data_dir=gs://bucket/it's; here/data" in shlex.split(job_script.partition("jaxls.main")[2])
    assert set(expected_flags.split()) <= set(shlex.split(commands))
    assert re.search(r"--max-run-duration=4200s|--valid-until-duration=3600s", commands)
    assert " delete " in commands.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "setup", "expected_message"),
    [
        ("--tpu=v4-8", "", "--tpu must be one of v5e-1"),
        ("--flagfile=osl.flags", "", "did you mean 'ols.flags'"),
        ("--bucket=s3://bucket", "", "--bucket must be"),
        ("--bucket=gs://missing", "", "cannot read --bucket=gs://missing"),
        ("--hours=nan", "", "--hours must be"),
        ("--hours=701 --tpu=v6e-16", "", "at most 700"),
        ("--dryrun", "", "unrecognized arguments"),
        ("-- --seed 1", "", "--flag=value"),
        ("-- --dataset=/home/me/photos", "", "does not exist on the workers"),
        ("-- --dataset=gs://bucket/missing", "", "gs://bucket/missing does not exist"),
        ("-- --dataset=tfds:../birds", "", "must be tfds:NAME"),
        ("-- --dataset=tfds:birds", "", "has no dataset in ArrayRecord format"),
        ("--tpu=v5e-16 -- --dataset=tfds:imagenet2012", "", "needs a disk of 233 GB"),
        ("", "old_gcloud", "gcloud 482.0.0 is too old"),
        ("", "api_disabled", "or it is disabled"),
        ("", "wrong_zone", "cannot use --tpu=v6e-1 in --zone=us-east5-a"),
        ("--tpu=v5e-4", "tasks_disabled", "Cloud Tasks API has not been used"),
        ("--tpu=v5e-4", "no_delete_permission", "gserviceaccount.com cannot delete TPUs"),
    ],
)
def test_launcher_invalid_input_prints_one_line_and_creates_nothing(cloud, arguments, setup, expected_message):
    cloud.write_tfds_dataset("birds/1.0.0", example_count=10, file_format="tfrecord")
    cloud.write_tfds_dataset("imagenet2012/5.1.0", example_count=1_300_000)
    (cloud.directory / "queue").touch()
    result = cloud.run_launcher(*arguments.split(), setup=setup)
    [line] = result.stderr.splitlines()
    assert (result.returncode, cloud.list_calls(" create "), cloud.list_tasks()) == (2, [], [])
    assert expected_message in line
