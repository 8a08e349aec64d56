"""Measures how often a whole comparison, with tuning and folds, calls equal methods different.

usage: python experiments/false_positives.py FEATURES.npz STUDY_COUNT

Each study draws 300 rows of x_train and y_train, and compares three copies of one randomized method with three seeds.
The copies differ only in their random numbers, so each is tuned differently and none is better.
"""

import contextlib
import io
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxls
from jaxls.cli.recipe import create_comparison_configs
from jaxls.comparison.statistics import BETTER, WORSE
from jaxls.comparison.sweep import run_comparison
from jaxls.data.sources.arrays import load_arrays
from jaxls.runtime.process import enable_compilation_cache

_EXAMPLE_COUNT = 300
_DRAW_COUNT = 100_000
_METHODS = tuple(f"__main__:create_copy,index={index}" for index in range(3))


def create_copy(index: int) -> jaxls.Method:
    """Returns a method that replaces 30% of each batch's labels at random, from the random stream `index`."""

    draws = np.random.default_rng(index).random((2, _DRAW_COUNT), np.float32)  # a table is faster than JAX's generator

    def compute_targets(learned: Any, batch: jaxls.Batch) -> jax.Array:
        offset = jax.random.key_data(batch.key)[0] % _DRAW_COUNT
        rate_draws, class_draws = jnp.asarray(draws)[:, (batch.ids + offset.astype(int)) % _DRAW_COUNT, None]
        random_labels = jnp.arange(batch.num_classes)[None] == jnp.floor(class_draws * batch.num_classes)
        return jnp.where(rate_draws < 0.3, random_labels, batch.labels)

    return jaxls.method(compute_targets)


def main(path: str, study_count: str) -> None:
    enable_compilation_cache()
    features, false_positive_count = np.load(path), 0
    for study in range(int(study_count)):
        ids = np.random.default_rng(study).choice(len(features["y_train"]), _EXAMPLE_COUNT, replace=False)
        with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(io.StringIO()):
            flags = {
                "methods": _METHODS,
                "seeds": 3,
                "seed": 3 * study,
                "epochs": 4,
                "batch_size": 32,
                "best": False,
                "workdir": workdir,
            }
            arrays = {key: features[key][ids] for key in ("x_train", "y_train")}
            analysis, _ = run_comparison(
                *create_comparison_configs(flags, load_arrays(arrays)), lambda *_: None, arrays
            )
        findings = [row["measures"]["error"]["finding"] for row in analysis.summary["methods"][1:]]
        false_positive_count += BETTER in findings or WORSE in findings
        print(f"{false_positive_count} of {study + 1} studies found a difference", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
