"""Every recipe of the paper compiles for one H100, and fits in its memory."""

from pathlib import Path

import pytest

from tests.gpu.runs import check_run_fits, parse_config

pytestmark = pytest.mark.gpu

RECIPE_DIRECTORY = Path(__file__).parents[2] / "experiments" / "paper"
# These recipes leave the dataset to the user.
DATASET_FLAGS = {"fine-grained": ["--dataset=tfds:caltech_birds2011"], "imagenet": ["--dataset=tfds:imagenet2012"]}


@pytest.mark.parametrize("path", sorted(RECIPE_DIRECTORY.glob("*.flags")), ids=lambda path: path.stem)
def test_recipe_fits_in_memory(path):
    check_run_fits(parse_config(f"--flagfile={path}", *DATASET_FLAGS.get(path.stem, ())))
