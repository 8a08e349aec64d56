"""A step compiles for eight GPUs, with its collectives."""

import math
import re

import jax
import pytest

from benchmarks.gpu_trainer import create_trainer, prepare_run
from benchmarks.mock_datasets import make_mock_dataset
from tests.gpu.runs import parse_config

pytestmark = pytest.mark.gpu


def count_collective_elements(hlo_text, operation):
    """Returns the total size of the results of every `operation`."""
    results = re.findall(rf" = (.*?) {operation}(?:-done)?\(", hlo_text)
    shapes = re.findall(r"\w\[([\d,]*)\]", " ".join(results))
    return sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


@pytest.mark.parametrize(
    "flags",
    [["--flagfile=ols.flags", "--parallel=pmap"], ["--model=tests.gpu.networks:NnxNet", "--parallel=shard_map"]],
    ids=["pmap", "shard_map"],
)
def test_step_on_eight_devices_sums_every_gradient(flags):
    config = parse_config(*flags)
    trainer = create_trainer(config, make_mock_dataset(config), device_count=8)
    steps, state, chunk = prepare_run(trainer, config)
    hlo_text = steps.compile_steps_async(state, chunk, 1).result().hlo_text
    assert "num_partitions=8" in hlo_text
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(state.variables.params))
    assert count_collective_elements(hlo_text, "all-reduce") >= parameter_count
    assert count_collective_elements(hlo_text, "all-gather") >= trainer.plan.batch_size  # each example's margin
