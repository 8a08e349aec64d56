"""Default settings give the right model for tables, in every form that the Python API takes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine

import jaxls
from jaxls import api
from jaxls.cli.recipe import create_alternative_configs, create_config
from jaxls.training.network import sample_vectors


def test_default_model_withstands_outliers_long_tails_and_many_categories():
    """Age and amount each decide one bit of the label, and the categories are irrelevant."""
    generator, row_count = np.random.default_rng(0), 3000
    age, amount = generator.normal(50, 10, row_count), generator.lognormal(10, 2.5, row_count)
    labels = 2 * (age > 50) + (amount > np.median(amount))
    age[7] = 99999
    categories = {name: generator.integers(0, 150, row_count).astype(str) for name in ("city", "job")}
    frame = pd.DataFrame({"age": age, "amount": amount, **{name: "c" + each for name, each in categories.items()}})
    frame.loc[:9, "city"] = [f"rare{row}" for row in range(10)]
    run = jaxls.train(frame.assign(label=labels))
    assert run.result["test_accuracy"] > 0.95

    (city,) = (column for column in run.description.table_encoding["columns"] if column["name"] == "city")
    rare_cities = [name for name in city["categories"] if name.startswith("rare")]
    rows = pd.DataFrame({"age": 50, "amount": np.median(amount), "city": [None, *rare_cities], "job": None})
    logits = run.compute_logits(rows)
    assert len(rare_cities) > 3
    assert np.abs(logits[1:] - logits[0]).max() < 0.2


def test_wine_gives_the_same_data_and_recipe_from_arrays_a_frame_and_a_file():
    wine = load_wine(as_frame=True)
    wine.frame.to_csv("wine.csv", index=False)
    results = []
    for dataset in (
        (wine.data.to_numpy(), wine.target.to_numpy()),
        (wine.data, wine.target),
        wine.frame,
        Path("wine.csv"),
    ):
        request = api._Request(dataset, None, {}, is_comparison=False)
        values, loaded = request.resolve()
        config = create_config(values, loaded)
        assert [each.model for each in create_alternative_configs(values, loaded)] == ["mlp"]
        train = api.prepare_dataset(config.select(api.DataConfig), arrays=request.arrays).train
        results.append((sample_vectors(train), config.get_fields("recipe") | {"dataset": None}))
    for vectors, recipe in results[1:]:
        assert_allclose(vectors, results[0][0])
        assert recipe == results[0][1]
    assert jaxls.train(load_wine(return_X_y=True)).result["test_accuracy"] > 0.94


def test_embeddings_keep_their_recipe():
    np.savez("set.npz", x_train=np.random.default_rng(0).normal(size=(50, 384)), y_train=np.arange(50) % 2)
    config = create_config({"dataset": "set.npz"})
    assert (config.optimizer, config.learning_rate) == ("adamw", 0.001)
    assert create_alternative_configs({"dataset": "set.npz"}) == ()


@pytest.mark.parametrize(
    ("dataset", "flags", "message"),
    [
        ((np.eye(4), [0, 1, 0, 1]), {"ignore_columns": ["a"]}, "--ignore_columns requires a table"),
        ((pd.DataFrame({"a": [1, 2]}), [0]), {}, "x_train has 2 rows and y_train has 1 values"),
        (pd.DataFrame({"a": [0.5, 1.5], "b": [2.5, 3.5]}), {}, "set --label_column to one of b, a"),
        (pd.DataFrame(), {}, "has no rows"),
    ],
)
def test_train_with_an_invalid_table_raises(dataset, flags, message):
    with pytest.raises(jaxls.InputError, match=message):
        jaxls.train(dataset, **flags)
