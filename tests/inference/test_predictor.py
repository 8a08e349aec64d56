import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxls
from jaxls import predict
from jaxls.cli.command import run_command
from jaxls.errors import InputError
from jaxls.main import main

VECTORS = np.random.default_rng(0).normal(size=(60, 4))
LABELS = (VECTORS[:, 0] > 0).astype(int)
COLUMNS = {
    "pet_id": [f"={row}" for row in range(60)],
    "weight": [None if row % 10 == 0 else 500 + 100 * value for row, value in enumerate(VECTORS[:, 0])],
    "color": ["red", "blue", None] * 20,
}


def train(directory, dataset):
    assert run_command(main, [f"--dataset={directory / dataset}", "--epochs=3", f"--workdir={directory}/run"]) == 0
    return jaxls.load_run(directory / "run")


def load_test_logits(predictor):
    return np.load(predictor.workdir / "predictions.npz")["test_logits"]


@pytest.fixture(scope="module")
def vector_predictor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vectors")
    np.savez(directory / "set.npz", x_train=VECTORS[:40], y_train=LABELS[:40], x_test=VECTORS[40:], y_test=LABELS[40:])
    return train(directory, "set.npz")


@pytest.fixture(scope="module")
def table_predictor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    table = pa.table(COLUMNS | {"label": LABELS, "split": ["train"] * 40 + ["test"] * 20})
    pyarrow.csv.write_csv(table, directory / "set.csv")
    return train(directory, "set.csv")


def test_predictor_of_vectors_matches_the_stored_logits(vector_predictor):
    logits = load_test_logits(vector_predictor)
    np.save("new.npy", VECTORS[40:])
    for inputs in (VECTORS[40:], VECTORS[40:].tolist(), "new.npy", vector_predictor.workdir.parent / "set.npz"):
        assert_allclose(vector_predictor.compute_logits(inputs), logits, atol=1e-5)
    assert_allclose(vector_predictor(VECTORS[40:]), softmax(logits / vector_predictor.temperature, 1), atol=1e-4)
    assert vector_predictor.compute_features(VECTORS).shape == (60, 4 * 17)  # each number and its 16 bins
    assert vector_predictor.result["test_accuracy"] == np.mean(logits.argmax(1) == LABELS[40:])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [(VECTORS[:, :3], "3 features, but the run was trained on 4"), (__file__, r"not an \.npy or \.npz file")],
)
def test_predictor_of_vectors_with_other_inputs_raises(vector_predictor, inputs, message):
    with pytest.raises(InputError, match=message):
        vector_predictor(inputs)


def test_predictor_of_a_table_in_any_form_matches_the_stored_logits(table_predictor):
    table = pa.table(COLUMNS).slice(40).select(["color", "pet_id", "weight"])
    pq.write_table(table, "new.parquet")
    pyarrow.csv.write_csv(table, "new.csv")
    Path("new.csv").write_text(Path("new.csv").read_text().replace(",", ";").replace(".", ",").upper())
    for inputs in (table, table.to_pydict(), "new.parquet", "new.csv"):
        assert_allclose(table_predictor.compute_logits(inputs), load_test_logits(table_predictor), atol=1e-5)
    assert_allclose(table_predictor.encode_table({"weight": [None], "color": ["red"]}), [[np.nan, 1, 0, 0, 1]])


@pytest.mark.parametrize(
    ("table", "message"),
    [({"color": ["red"]}, "no column 'weight'"), ({"color": ["red"], "weight": ["heavy"]}, "but also 'heavy'")],
)
def test_predictor_of_a_table_with_invalid_columns_raises(table_predictor, table, message):
    with pytest.raises(InputError, match=message):
        table_predictor(table)


def test_predict_on_a_table_names_rows_by_id_and_warns_of_unknown_categories(table_predictor, capsys):
    Path("new.csv").write_text("pet_id,weight,color\n=1,100,green\nb,900,red\n")
    assert run_command(predict.main, [f"--workdir={table_predictor.workdir}", "--format=csv", "new.csv"]) == 0
    output = capsys.readouterr()
    assert [row[:2] for row in csv.reader(io.StringIO(output.out))] == [["pet_id", "class"], ["'=1", "0"], ["b", "1"]]
    assert "color='green'" in output.err


def test_load_run_of_a_comparison_opens_its_best_run(vector_predictor):
    Path("comparison").mkdir()
    Path("comparison/comparison.json").touch()
    with pytest.raises(InputError, match="no complete best/ run"):
        jaxls.load_run("comparison")
    shutil.copytree(vector_predictor.workdir, "comparison/best")
    assert jaxls.load_run("comparison").result == vector_predictor.result
