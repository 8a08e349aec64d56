"""Every method compiles for a GPU. They share one step, as in a comparison, unless they need a teacher."""

import dataclasses
import re

import numpy as np
import pytest

from benchmarks.gpu_trainer import compile_run, create_trainer, prepare_run
from benchmarks.mock_datasets import make_mock_dataset
from jaxls.smoothing.registry import METHODS
from jaxls.training.methods import needs_teacher
from tests.gpu.runs import SMALL_IMAGES, check_programs, parse_config

pytestmark = pytest.mark.gpu

CONFIG = parse_config("--model=tests.gpu.networks:LinenNet", "--batch_size=64")
SHARED_METHODS = [name for name in METHODS if not needs_teacher(name)]


@pytest.fixture(scope="module")
def shared_trainer():
    return create_trainer(CONFIG, make_mock_dataset(CONFIG, SMALL_IMAGES), specs=SHARED_METHODS)


def test_shared_step_has_a_branch_for_each_method(shared_trainer):
    steps, state, chunk = prepare_run(shared_trainer, CONFIG)
    hlo_text = steps.compile_steps_async(state, chunk, 1).result().hlo_text
    branch_lists = re.findall(r"branch_computations=\{(.*?)\}", hlo_text)
    assert len(SHARED_METHODS) in [len(branches.split(",")) for branches in branch_lists]


@pytest.mark.parametrize("name", SHARED_METHODS)
def test_method_compiles(name, shared_trainer):
    earlier_count = len(shared_trainer.parallel.programs)
    programs = compile_run(shared_trainer, dataclasses.replace(CONFIG, smoothing=name))
    assert len(programs) > earlier_count  # its own programs, for the end of an epoch and the soft labels
    check_programs(programs)


@pytest.mark.parametrize("name", list(filter(needs_teacher, METHODS)))
def test_method_with_teacher_compiles(name, monkeypatch):
    logits = np.zeros((SMALL_IMAGES.split_sizes["train"], SMALL_IMAGES.num_classes), np.float32)
    monkeypatch.setattr("jaxls.training.trainer.compute_teacher_logits", lambda path, dataset: logits)
    monkeypatch.setattr("jaxls.training.trainer._compute_shared_fingerprints", lambda *arguments: {})
    config = dataclasses.replace(CONFIG, smoothing=name, teacher="teacher")
    check_programs(compile_run(create_trainer(config, make_mock_dataset(config, SMALL_IMAGES)), config))
