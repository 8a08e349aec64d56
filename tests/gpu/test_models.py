"""Each model family's train and evaluation programs compile for a GPU."""

import numpy as np
import pytest

from benchmarks.gpu_trainer import compile_run, create_trainer
from benchmarks.mock_datasets import make_mock_dataset
from jaxls.data.dataset import Dataset, Split
from jaxls.models.registry import MODEL_FAMILIES, find_model_family
from tests.gpu.runs import SMALL_IMAGES, check_programs, parse_config
from tests.models.test_stored_run import write_run

pytestmark = pytest.mark.gpu

# The recipes add larger ResNets, pretrained ones and a frozen transformer.
FLAGS_BY_FAMILY = {
    "speednet": [["--model=speednet", "--width=0.25", "--mixup=0.2", "--cutmix=1", "--ema_decay=0.99"]],
    "resnet": [["--model=resnet20", "--accumulate=2"]],
    "mlp": [["--model=linear"], ["--model=mlp"]],
    "stored_run": [["--model=./run"]],
    "pretrained": [["--model=mock/two-block-dinov2", "--image_size=28", "--optimizer=adamw"]],
    "user_module": [["--model=tests.gpu.networks:NnxNet"], ["--model=tests.gpu.networks:LinenNet"]],
}


def make_vector_dataset():
    split = Split.from_arrays(np.random.default_rng(0).standard_normal((1024, 64), np.float32), np.arange(1024) % 10)
    return Dataset(split, split, tuple("0123456789"))


@pytest.mark.parametrize("family_name", MODEL_FAMILIES)
def test_model_family_compiles(family_name):
    family = MODEL_FAMILIES[family_name]
    if family_name == "stored_run":
        write_run("run", "speednet", [6, 6, 3])
    for flags in FLAGS_BY_FAMILY[family_name]:
        config = parse_config("--batch_size=64", *flags)
        assert find_model_family(config.model) is family
        dataset = make_mock_dataset(config, SMALL_IMAGES) if "image" in family.input_kinds else make_vector_dataset()
        check_programs(compile_run(create_trainer(config, dataset), config))
