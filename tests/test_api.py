import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from numpy.testing import assert_allclose

import jaxls
from jaxls.api import compare_methods, train

VECTORS = tiny.make_vectors(120)


def test_train_on_arrays_returns_a_run_and_changes_no_jax_setting():
    settings = dict(jax.config.values)
    run = train(VECTORS, smoothing=jaxls.uniform(0.2), batch_size=24, learning_rate=0.03, epochs=3)
    assert dict(jax.config.values) == settings
    assert run.result["test_accuracy"] > 0.6
    inputs = VECTORS["x_train"]
    assert_allclose(run(inputs), jax.nn.softmax(run.compute_logits(inputs) / run.temperature), atol=1e-5)
    assert_allclose(jaxls.load_run(run.workdir)(inputs), run(inputs))


def test_train_with_objects_names_the_workdir_after_what_they_compute(monkeypatch):
    def find_workdir(dataset=None, **flags):
        def record_workdir(config, arrays):
            raise LookupError(config.get_workdir())

        monkeypatch.setattr("jaxls.training.trainer.train", record_workdir)
        with pytest.raises(LookupError) as caught:
            train(dataset or VECTORS, **flags)
        return caught.value.args[0]

    def create_model(activation, seed=0):
        return nnx.Sequential(activation, nnx.Linear(8, 3, rngs=nnx.Rngs(seed)))

    variants = [
        {"smoothing": jaxls.ols(0.5)},
        {"smoothing": jaxls.ols(0.6)},
        {"smoothing": jaxls.ols(0.5), "dataset": tiny.make_vectors(120, seed=1)},
        {"model": create_model(nnx.relu)},
        {"model": create_model(nnx.tanh)},
        {"model": create_model(nnx.tanh, seed=1)},
    ]
    workdirs = [find_workdir(**flags) for flags in variants]
    assert len(set(workdirs)) == len(variants)
    assert [find_workdir(smoothing=jaxls.ols(0.5)), find_workdir(model=create_model(nnx.relu))] == workdirs[::3]


def test_train_with_a_module_instance_trains_and_leaves_the_instance_unchanged(monkeypatch):
    images, labels = tiny.make_images_and_labels(60)
    model = tiny.Net(3, nnx.Rngs(0))
    kernel = np.array(model.head.kernel[...])
    run = train({"x_train": images, "y_train": labels}, model=model, epochs=1, batch_size=24)
    assert run(images).shape == (60, 3)
    assert_allclose(model.head.kernel[...], kernel)
    monkeypatch.setattr("jaxls.user_code._OBJECTS", {})
    with pytest.raises(jaxls.InputError, match="another process"):
        jaxls.load_run(run.workdir)


def test_compare_methods_with_a_method_object_returns_the_stored_summary():
    flags = {"learning_rate": [0.01, 0.1], "seeds": 2, "epochs": 1, "batch_size": 24, "best": False}
    summary = compare_methods(VECTORS, methods=[jaxls.uniform()], **flags)
    assert summary == json.loads(Path(summary["workdir"], "summary.json").read_text())
    assert [candidate["learning_rate"] for candidate in summary["methods"][0]["candidates"]] == [0.01, 0.1]


@pytest.mark.parametrize(
    ("dataset", "flags", "message"),
    [
        (VECTORS["x_train"], {}, "dataset must be"),
        (VECTORS, {"epoch": 1}, "did you mean '--epochs'"),
        (VECTORS, {"epochs": 0}, "--epochs must be at least 1"),
        (VECTORS, {"smoothing": jaxls.ols}, r"such as jaxls.ols\(\)"),
        (VECTORS, {"model": "resnet18"}, "does not take vectors"),
        (VECTORS, {"methods": ["ols"]}, "compare_methods only"),
        (VECTORS, {"compilation_cache": "none"}, "whole process"),
    ],
)
def test_train_with_invalid_arguments_raises_input_error(dataset, flags, message):
    with pytest.raises(jaxls.InputError, match=message):
        train(dataset, **flags)
    assert not Path("runs").exists()


def test_documented_example_trains_an_accurate_run():
    page, names = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8"), {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["run"].result["test_accuracy"] > 0.9
