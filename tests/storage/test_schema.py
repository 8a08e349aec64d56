"""A rename of anything that is stored fails here. It then needs an entry in the schema, not a new fixture."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxls.config import Config
from jaxls.data.dataset import Dataset, Split
from jaxls.models.resnet import Architecture
from jaxls.storage import schema
from jaxls.training.trainer import Trainer

STORED_KEYS = json.loads((Path(__file__).parents[1] / "fixtures/stored_keys.json").read_text())
SPLIT = Split.from_arrays(np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8), np.arange(12) % 3)


def list_stored_names(**flags):
    config = Config(**flags)
    trainer = Trainer(config, Dataset(SPLIT, SPLIT, tuple("abc")), jax.devices()[:1])
    arrays = schema.encode_arrays(trainer.get_steps(config.smoothing).create_state(0), schema.STATE_KEYS)
    return sorted({re.sub(r"(blocks|layers|groups)\.\d+", r"\1.N", name) for name in arrays})


@pytest.mark.parametrize("case", STORED_KEYS["states"])
def test_encode_arrays_of_each_model_and_optimizer_gives_the_stored_names(case):
    model, optimizer = case.split()
    assert list_stored_names(model=model, optimizer=optimizer, width=0.1) == STORED_KEYS["states"][case]


@pytest.mark.parametrize("method", STORED_KEYS["methods"])
def test_encode_arrays_of_each_stateful_method_gives_the_stored_names(method):
    names = list_stored_names(model="tiny:Net", smoothing=method)
    assert [name for name in names if name.startswith("smoothing.learned")] == STORED_KEYS["methods"][method]


def test_config_defaults_behind_the_default_workdir_are_the_stored_ones():
    assert STORED_KEYS["recipe_defaults"].items() <= Config.get_defaults().items()


def test_architecture_fields_are_the_stored_ones():
    assert set(STORED_KEYS["architecture"]) <= set(Architecture._fields)


def test_encode_arrays_with_a_field_that_the_schema_lacks_raises():
    class RenamedState(NamedTuple):
        weights: int

    with pytest.raises(KeyError, match="weights"):
        schema.encode_arrays(RenamedState(1), schema.STATE_KEYS)
