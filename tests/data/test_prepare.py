import dataclasses
from pathlib import Path

import numpy as np

from jaxls.data.prepare import DataConfig, prepare_dataset

CONFIG = DataConfig("set.npz", None, None, None, None, "symmetric", 0, 0, 0.25, None)
ARRAYS = {"x_train": np.random.default_rng(0).normal(size=(40, 3)), "y_train": np.arange(40) % 2}


def test_prepare_dataset_as_a_pool_applies_labels_and_noise_to_every_example():
    np.save("labels.npy", 1 - ARRAYS["y_train"])
    config = dataclasses.replace(CONFIG, train_labels="labels.npy", noise_rate=0.25)
    dataset = prepare_dataset(config, pool=True, arrays=ARRAYS)
    assert (dataset.has_own_test, dataset.validation, dataset.test) == (False, None, dataset.train)
    assert dataset.train.rows.tolist() == list(range(40))
    assert (dataset.train.labels != ARRAYS["y_train"]).sum() == 30


def test_prepare_dataset_as_a_pool_keeps_the_users_test_split():
    arrays = ARRAYS | {"x_test": np.ones((2, 3)), "y_test": [0, 1]}
    dataset = prepare_dataset(dataclasses.replace(CONFIG, train_examples=10), pool=True, arrays=arrays)
    assert (dataset.has_own_test, dataset.train.size, dataset.test.size) == (True, 10, 2)


def test_prepare_dataset_of_a_table_fits_categories_on_the_final_training_rows():
    Path("set.csv").write_text("city,label\n" + "".join(f"c{row // 2},{row % 2}\n" for row in range(40)))
    dataset = prepare_dataset(dataclasses.replace(CONFIG, dataset="set.csv", train_examples=6))
    cities = sorted({f"c{row // 2}" for row in dataset.train.rows})
    assert dataset.table_encoding["columns"][0]["categories"] == cities
    assert {split.input_spec.shape for split in dataset.splits.values()} == {(len(cities),)}
