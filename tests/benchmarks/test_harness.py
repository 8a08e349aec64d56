import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.harness import BenchmarkCase, run_benchmark, run_round_robin


def test_run_benchmark_two_cases_alternates_order_and_excludes_warmup(monkeypatch):
    mock_time, call_order = [0.0], []
    monkeypatch.setattr("benchmarks.harness.time.perf_counter", lambda: mock_time[0])

    def make_case(name, seconds):
        def run():
            mock_time[0] += seconds if name in call_order else 100
            call_order.append(name)
            return 10

        return BenchmarkCase(name, run)

    fast_row, slow_row = run_benchmark("title", [make_case("a", 1), make_case("b", 4)], "b", round_count=2)["rows"]
    assert "".join(call_order) == "ababba"
    assert (fast_row["slowest"], fast_row["ratio"], slow_row["ratio"]) == pytest.approx((10, 4, 1))


def make_python_command(code):
    return [sys.executable, "-S", "-c", code]


def test_run_round_robin_dependent_processes_interleaves_and_excludes_suspended_time():
    """The consumer cannot exit until the producer has run."""
    consumer = make_python_command("import os\nwhile not os.path.exists('done'): pass\nprint('first')")
    producer = make_python_command(
        "import time\nwhile time.process_time() < 0.3: pass\nopen('done', 'w'); print('second')"
    )
    start_time = time.perf_counter()
    seconds, outputs = zip(*run_round_robin([consumer, producer], 0.05), strict=True)
    assert [output.strip() for output in outputs] == ["first", "second"]
    assert 0.25 < min(seconds) < sum(seconds) < time.perf_counter() - start_time


def test_run_round_robin_failed_process_kills_suspended_process():
    looping_command = make_python_command(
        "import os\nprint(os.getpid(), file=open('pid', 'w'), flush=True)\nwhile True: pass"
    )
    failing_command = make_python_command(
        "import os\nwhile not (os.path.exists('pid') and os.path.getsize('pid')): pass\nraise SystemExit(3)"
    )
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        run_round_robin([looping_command, failing_command], 0.05)
    assert not psutil.pid_exists(int(Path("pid").read_text()))
