"""Adversarial images: each pixel, from 0 to 1, moves by at most ε."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from jaxls.data.dataset import Split
from jaxls.evaluation.evaluator import Evaluator
from jaxls.models.variables import ModelVariables

_MAX_CHUNK_VALUES = 1 << 22

type GradientFunction = Callable[[np.ndarray], np.ndarray]  # of each image's loss with respect to its pixels
type Attack = Callable[[GradientFunction, np.ndarray, AttackConfig, Generator], np.ndarray]


class AttackConfig(NamedTuple):
    epsilon: float
    steps: int
    step_size: float


def fgsm(gradient_fn: GradientFunction, images: np.ndarray, config: AttackConfig, rng: Generator) -> np.ndarray:
    """One step of size ε (Goodfellow 2015)."""
    return np.clip(images + config.epsilon * np.sign(gradient_fn(images)), 0, 1)


def pgd(gradient_fn: GradientFunction, images: np.ndarray, config: AttackConfig, rng: Generator) -> np.ndarray:
    """Small steps from a random start, each projected back within ε (Madry 2018)."""
    low, high = np.maximum(images - config.epsilon, 0), np.minimum(images + config.epsilon, 1)
    attacked = np.clip(images + rng.uniform(-config.epsilon, config.epsilon, images.shape), low, high)
    for _ in range(config.steps):
        attacked = np.clip(attacked + config.step_size * np.sign(gradient_fn(attacked)), low, high)
    return attacked


ATTACKS: dict[str, Attack] = {"fgsm": fgsm, "pgd": pgd}


def compute_attacked_accuracy(
    attack: Attack, config: AttackConfig, evaluator: Evaluator, variables: ModelVariables, split: Split
) -> float:
    chunk_size, rng = max(1, _MAX_CHUNK_VALUES // math.prod(split.input_spec.shape)), np.random.default_rng(0)

    def count_correct(chunk: Split) -> int:
        def make_split(pixels: np.ndarray) -> Split:
            return Split.from_arrays((255 * pixels).astype(np.float32), chunk.labels)

        def compute_gradients(pixels: np.ndarray) -> np.ndarray:
            return evaluator.compute_input_gradients(variables, make_split(pixels))

        attacked = attack(compute_gradients, chunk.read_inputs() / 255, config, rng)
        return int(np.sum(evaluator.compute_logits(variables, make_split(attacked)).argmax(1) == chunk.labels))

    starts = range(0, split.size, chunk_size)
    return sum(count_correct(split.select(slice(start, start + chunk_size))) for start in starts) / split.size
