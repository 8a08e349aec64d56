from pathlib import Path

import pytest

from benchmarks.gpu_compilation import main

pytestmark = pytest.mark.gpu

FLAGS = ["--model=tests.gpu.networks:LinenNet", "--optimizer=sgd", "--scales=1"]


def read_kernel_counts(output):
    """Returns the name and the kernel count of each row of the table."""
    rows = [line.rsplit(maxsplit=3) for line in output.splitlines()[1:-1]]
    return [(name, int(kernel_count)) for name, _, _, kernel_count in rows]


def test_command_lists_every_program_and_the_total(capsys):
    main(FLAGS)
    *programs, total = read_kernel_counts(capsys.readouterr().out)
    assert {"trace_steps(1)", "_run_batches(eval_step, 1)", "jit sample_augmentations"} <= dict(programs).keys()
    assert total == ("total", sum(kernel_count for _, kernel_count in programs))


def test_step_only_writes_the_hlo_of_the_counted_step(capsys):
    main([*FLAGS, "--step_only", "--hlo=step.hlo"])
    hlo_text = Path("step.hlo").read_text()
    kernel_count = hlo_text.count(" fusion(") + hlo_text.count(" custom-call(")
    assert kernel_count > 0
    assert read_kernel_counts(capsys.readouterr().out) == [("trace_steps(1)", kernel_count), ("total", kernel_count)]


@pytest.mark.parametrize(("flag", "message"), [("--dataset=photos", "no known shape"), ("--epoch=1", "--epochs")])
def test_invalid_flag_is_a_usage_error(flag, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([flag])
    assert message in capsys.readouterr().err
