"""Sends SIGKILL to a run at random times, resumes it each time, and checks that it matches an uninterrupted run.

usage: python experiments/kill_and_resume.py KILL_COUNT [the trainer's flags ...]

Set --epochs high enough that the run is still incomplete after KILL_COUNT kills. With --checkpoint_seconds=0, most
kills interrupt a checkpoint write.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_MAX_DELAY_AFTER_CHECKPOINT_SECONDS = 0.3
_MAX_DELAY_AFTER_START_SECONDS = 8


def main(kill_count: int, flags: list[str]) -> None:
    """Kills and resumes a run with `flags` `kill_count` times. Exits with status 1 unless it matches the reference."""
    rng, interrupted_write_count = random.Random(0), 0
    with tempfile.TemporaryDirectory() as directory:
        reference_workdir, resumed_workdir = Path(directory, "reference"), Path(directory, "resumed")
        for index in range(kill_count):
            start_step = _get_latest_step(resumed_workdir)
            process = _start_trainer(flags, resumed_workdir)
            # Startup dominates the process's lifetime, so four kills in five first wait for a new checkpoint.
            after_checkpoint = index % 5 > 0
            while after_checkpoint and _get_latest_step(resumed_workdir) == start_step and process.poll() is None:
                time.sleep(0.01)
            max_delay = _MAX_DELAY_AFTER_CHECKPOINT_SECONDS if after_checkpoint else _MAX_DELAY_AFTER_START_SECONDS
            time.sleep(rng.uniform(0, max_delay))
            if process.poll() is not None:
                sys.exit(f"the trainer exited with status {process.returncode} after {index} of {kill_count} kills")
            process.kill()
            process.wait()
            interrupted_write_count += any(resumed_workdir.glob("checkpoints/*tmp*"))
            print(f"kill {index + 1}: the latest checkpoint is at step {_get_latest_step(resumed_workdir)}", flush=True)
        for workdir in (resumed_workdir, reference_workdir):
            if exit_status := _start_trainer(flags, workdir).wait():
                sys.exit(f"the {workdir.name} run exited with status {exit_status}")
        if _read_params_hash_and_losses(resumed_workdir) != _read_params_hash_and_losses(reference_workdir):
            sys.exit("the resumed run differs from the reference run in params_sha256 or train_loss")
    print(
        f"After {kill_count} kills, {interrupted_write_count} during a checkpoint write, "
        "the parameters and each epoch's loss match an uninterrupted run's."
    )


def _start_trainer(flags: list[str], workdir: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "jaxls.main", *flags, f"--workdir={workdir}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def _get_latest_step(workdir: Path) -> int:
    return max((int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def _read_params_hash_and_losses(workdir: Path) -> tuple[str, list[tuple[int, float]]]:
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    params_hash = json.loads((workdir / "result.json").read_text())["params_sha256"]
    return params_hash, [(record["epoch"], record["train_loss"]) for record in records]


if __name__ == "__main__":
    if len(sys.argv) < 2 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    main(int(sys.argv[1]), sys.argv[2:])
