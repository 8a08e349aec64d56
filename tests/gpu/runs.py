"""Compiles runs for a GPU, and checks their programs."""

from benchmarks.gpu_target import MEMORY_LIMIT_BYTES
from benchmarks.gpu_trainer import compile_run, create_trainer
from benchmarks.mock_datasets import DatasetShape, make_mock_dataset
from jaxls.cli.flags import parse_flags
from jaxls.config import Config

SMALL_IMAGES = DatasetShape(10, {"train": 1024, "test": 256}, image_size=6)


def parse_config(*flags):
    return Config(**parse_flags(flags, Config)[0])


def check_programs(programs):
    """There must be a train step and an evaluation, each with kernels."""
    for name in ("trace_steps", "eval_step"):
        assert any(name in program.name and program.list_kernels() for program in programs), f"no program is {name}"


def check_run_fits(config, shape=None):
    """Counts every transferred array as resident, and adds the largest allocation of any one program."""
    trainer = create_trainer(config, make_mock_dataset(config, shape))
    programs = compile_run(trainer, config)
    check_programs(programs)
    network = trainer.trained_network
    variables = network.create_variables(config.seed)
    for split in network.dataset.held_out_splits.values():
        network.evaluator.compile_async(variables, split, 1)  # transfers the split, or its first batches
    resident_bytes, peak_bytes = trainer.parallel.transferred_bytes, max(program.peak_bytes for program in programs)
    summary = f"{resident_bytes / 1e9:.2f} GB resident and {peak_bytes / 1e9:.2f} GB in a program"
    print(summary)
    assert resident_bytes + peak_bytes <= MEMORY_LIMIT_BYTES, f"{summary} exceed {MEMORY_LIMIT_BYTES / 1e9:.2f} GB"
