"""Every preset compiles for one H100, and fits in its memory."""

import pytest

from benchmarks.mock_datasets import DatasetShape
from jaxls.cli.flag_files import PRESET_DIRECTORY
from tests.gpu.runs import check_run_fits, parse_config

pytestmark = pytest.mark.gpu

# These presets leave the dataset to the user.
DATASET_FLAGS = {name: ["--dataset=tfds:caltech_birds2011"] for name in ("finetune", "finetune-resnet")}


@pytest.mark.parametrize("path", sorted(PRESET_DIRECTORY.glob("*.flags")), ids=lambda path: path.stem)
def test_preset_fits_in_memory(path):
    check_run_fits(parse_config(f"--flagfile={path}", *DATASET_FLAGS.get(path.stem, ())))


def test_memory_check_counts_resident_data(monkeypatch):
    monkeypatch.setattr("tests.gpu.runs.MEMORY_LIMIT_BYTES", 600_000_000)
    shape = DatasetShape(10, {"train": 200_000, "test": 8}, image_size=32)
    with pytest.raises(AssertionError, match=r"0\.6\d GB resident"):
        check_run_fits(parse_config("--model=tests.gpu.networks:LinenNet"), shape)


def test_memory_check_counts_activations():
    shape = DatasetShape(10, {"train": 4096, "test": 8}, image_size=256)
    config = parse_config("--model=tests.gpu.networks:LinenNet", "--batch_size=4096", "--width=16")
    with pytest.raises(AssertionError, match=r"\d{3}\.\d+ GB in a program"):
        check_run_fits(config, shape)
