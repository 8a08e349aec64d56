import chex
import jax
import numpy as np
import pytest
import tiny

from jaxls.cli.recipe import create_config
from jaxls.data.dataset import Dataset, Split
from jaxls.training.batched import BatchedTrainer, Holdout, TrainingRequest
from jaxls.training.trainer import Trainer

ARRAYS = tiny.make_vectors(96)
IS_HELD_OUT = np.arange(96) % 4 == 0


def create_trainer(inputs=ARRAYS["x_train"], labels=ARRAYS["y_train"]):
    split = Split.from_arrays(inputs, labels)
    flags = {"model": "mlp", "width": 0.05, "epochs": 2, "batch_size": 24, "class_weights": "balanced"}
    dataset = Dataset(split, split, tuple("abc"))
    return Trainer(create_config(flags | {"ema_decay": 0.8}, dataset), dataset, jax.devices()[:1])


def train_batched(trainer, requests):
    network = trainer.network
    requests = [
        TrainingRequest(trainer.get_steps(spec, rate), Holdout(network, mask, network.dataset.test), seed)
        for spec, rate, mask, seed in requests
    ]
    results = dict(BatchedTrainer(network, trainer.sampler, "balanced").train(requests))
    return [results[index].variables for index in range(len(requests))]


REQUESTS = [
    ("ols", 0.01, IS_HELD_OUT, 0),
    ("ols,alpha=0.25", 0.03, np.zeros(96, bool), 1),
    ("ols", 1e38, IS_HELD_OUT, 0),
]


@pytest.fixture(scope="module")
def models():
    return train_batched(create_trainer(), REQUESTS)


def test_batched_model_without_a_holdout_matches_an_ordinary_run(models):
    trainer = create_trainer()
    steps = trainer.get_steps("ols,alpha=0.25", 0.03)
    state = trainer.parallel.replicate(steps.create_state(1))
    for chunk in trainer.loader.iterate_chunks(1, 0):
        state = steps.end_period(steps.run_steps(state, chunk, 4, 1))
    chex.assert_trees_all_close(models[1], jax.device_get(state.eval_variables), atol=1e-5)


def test_batched_model_does_not_depend_on_its_held_out_examples(models):
    inputs = np.where(IS_HELD_OUT[:, None], 5 - ARRAYS["x_train"], ARRAYS["x_train"])
    trainer = create_trainer(inputs, np.where(IS_HELD_OUT, 2, ARRAYS["y_train"]))
    chex.assert_trees_all_close(train_batched(trainer, REQUESTS[:1])[0], models[0], atol=1e-6)


def test_batched_model_that_diverges_leaves_the_others_finite(models):
    assert models[2] is None
    chex.assert_tree_all_finite(models[:2])
