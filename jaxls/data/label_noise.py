"""Corrupts training labels at random."""

import numpy as np

NOISE_TYPES = ("symmetric", "pair")


def add_noise(labels: np.ndarray, num_classes: int, noise_type: str, rate: float, seed: int) -> np.ndarray:
    """Returns a copy of `labels` in which exactly the fraction `rate` is wrong.

    Args:
        labels: (N,) class indices.
        num_classes: The number of classes.
        noise_type: "symmetric" draws uniformly from the other classes, and "pair" takes the next class.
        rate: The fraction of the labels to corrupt.
        seed: The random seed.
    """
    # The stream differs from that of `stratified_split`, or the validation split would get all of the noise.
    rng = np.random.RandomState([seed, 1])
    corrupted_ids = rng.permutation(len(labels))[: round(rate * len(labels))]
    noisy_labels = labels.copy()
    noisy_labels[corrupted_ids] += rng.randint(1, num_classes, len(corrupted_ids)) if noise_type == "symmetric" else 1
    return noisy_labels % num_classes
