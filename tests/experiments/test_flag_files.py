from pathlib import Path

import numpy as np
import pytest

from jaxls.cli.flags import parse_flags
from jaxls.config import Config
from jaxls.smoothing.registry import build_method
from jaxls.training.optimizers import OptimizerConfig

EXPERIMENTS_DIRECTORY = Path(__file__).parents[2] / "experiments"


def read_recipe(name):
    return Config(**parse_flags([f"--flagfile={EXPERIMENTS_DIRECTORY}/paper/{name}.flags"], Config)[0])


@pytest.mark.parametrize("path", sorted(EXPERIMENTS_DIRECTORY.glob("paper/*.flags")), ids=lambda path: path.stem)
def test_schedule_with_paper_flags_decays_at_published_epochs(path):
    config = read_recipe(path.stem)
    peak_learning_rate, decay_epochs = {300: (0.1, [150, 225]), 100: (0.01, [45, 80]), 90: (0.1, [30, 60])}[
        config.epochs
    ]
    optimizer_config = config.select(OptimizerConfig, total_steps=config.epochs, batched=False)
    epochs = np.arange(config.epochs)
    expected = peak_learning_rate / 10 ** np.digitize(epochs, decay_epochs)
    np.testing.assert_allclose(optimizer_config.create_schedule(config.learning_rate)(epochs), expected, 1e-5)


def test_cifar_method_in_first_epoch_halves_the_hard_loss():
    method = build_method(read_recipe("cifar").smoothing)
    loss, _ = method.loss(method.init(num_classes=2), np.log(np.float32([[0.9, 0.1], [0.2, 0.8]])), np.array([0, 1]))
    np.testing.assert_allclose(loss, -np.log([0.9, 0.8]).mean() / 2, 1e-5)


def test_fine_grained_method_sums_both_losses_and_freezes_confident_rows():
    method, labels = build_method(read_recipe("fine-grained").smoothing), np.array([0, 1])
    first, second = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.6, 0.4], [0.3, 0.7]]], np.float32)
    state = method.end_epoch(method.loss(method.init(num_classes=2), np.log(first), labels)[1])
    loss, state = method.loss(state, np.log(second), labels)
    np.testing.assert_allclose(loss, -((np.eye(2) + first) * np.log(second)).sum(1).mean(), 1e-5)
    np.testing.assert_allclose(method.soft_labels(method.end_epoch(state)), [first[0], second[1]], 1e-5)
