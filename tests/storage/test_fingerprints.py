"""A stored result is refused once the data, code or files behind it have changed."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.errors import InputError
from jaxls.main import main
from jaxls.source_hash import hash_source

METHOD_SOURCE = """
import jaxls
EPSILON = 0.1

def get_epsilon():
    from helpers import FACTOR
    return FACTOR * EPSILON

def mine():
    return jaxls.uniform(get_epsilon())
"""
MODEL_SOURCE = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.first, self.second = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, images):
        return self.second(nnx.relu(self.first(images.mean((1, 2)))))
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(name, source):
        Path(f"{name}.py").write_text(source)
        names.add(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield write
    for name in names:
        sys.modules.pop(name, None)


def assert_refused(command, arguments, message, capsys):
    before = tiny.snapshot_files("run")
    assert run_command(command, arguments) == 2
    assert message in capsys.readouterr().err
    assert tiny.snapshot_files("run") == before


def test_complete_run_with_one_changed_pixel_or_prior_names_it(capsys):
    Path("prior.csv").write_text("1,2,3")
    arguments = [
        *tiny.write_dataset_and_get_flags("."),
        "--epochs=1",
        "--smoothing=prior,distribution=prior.csv",
        "--workdir=run",
    ]
    assert run_command(main, arguments) == 0
    Path("prior.csv").write_text("3,2,1")
    assert_refused(main, arguments, "error: the file prior.csv changed since the run in run began", capsys)
    Path("prior.csv").write_text("1,2,3")
    arrays = dict(np.load("tiny.npz"))
    arrays["x_train"][101, 3, 3, 1] ^= 1
    np.savez("tiny.npz", **arrays)
    assert_refused(main, arguments, "error: the train images changed", capsys)


def test_pretrained_run_has_its_configs_normalization_and_refuses_other_weights(flags, capsys):
    save_file(tensors := tiny.make_resnet_tensors(), "model.safetensors")
    Path("config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5, 0.5, 0.5]}}')
    arguments = [*flags, "--model=model.safetensors", "--freeze_backbone", "--epochs=1", "--workdir=run"]
    assert run_command(main, arguments) == 0
    assert_allclose(load_file("run/model.safetensors")["normalisation.mean"], 127.5)
    save_file(tensors | {"bn1.bias": 1 + tensors["bn1.bias"]}, "model.safetensors")
    assert_refused(main, arguments, "the weights of", capsys)


def test_comparison_after_a_fix_to_a_users_method_lists_only_its_runs(flags, write_module, capsys):
    write_module("helpers", "FACTOR = 1")
    write_module("methods", METHOD_SOURCE)
    arguments = [
        *flags,
        "--epochs=1",
        "--methods=hard",
        "--methods=methods:mine",
        "--workdir=run",
        "--notune",
        "--nobest",
    ]
    assert run_command(compare.main, [*arguments, "--seeds=1"]) == 0
    write_module("methods", METHOD_SOURCE.replace("0.1", "0.2"))
    message = "the source of methods:mine changed since 1 of the runs began"
    assert_refused(compare.main, [*arguments, "--seeds=2"], message, capsys)


@pytest.mark.parametrize(
    ("source", "helpers", "is_same"),
    [
        (METHOD_SOURCE.replace("= 0.1", "=   0.10  # a comment"), "FACTOR = 1", True),
        (
            METHOD_SOURCE + "import math\ndef other(): return math.pi\nif __name__ == '__main__': other()",
            "FACTOR=1",
            True,
        ),
        (METHOD_SOURCE.replace("FACTOR *", "FACTOR /"), "FACTOR = 1", False),
        (METHOD_SOURCE + "EPSILON += 0.1", "FACTOR = 1", False),
        (METHOD_SOURCE, "FACTOR = 2", False),
        (
            '"""Mine."""' + METHOD_SOURCE.replace("import jaxls", "import jaxls, math") + "X: int = 3",
            "FACTOR = 1",
            True,
        ),
        (METHOD_SOURCE + "import helpers", "FACTOR = 1", False),
        (METHOD_SOURCE + "_ = get_epsilon()", "FACTOR = 1", False),
        (METHOD_SOURCE, "from .. import a\nFACTOR = 1", False),
        (METHOD_SOURCE, "FACTOR = (", False),
    ],
    ids=[
        "comment",
        "unused_definitions",
        "called_function",
        "later_statement",
        "imported_module",
        "docstring",
        "side_effect_import",
        "side_effect_call",
        "bad_relative_import",
        "syntax_error",
    ],
)
def test_hash_source_changes_only_with_the_code_that_the_function_uses(source, helpers, is_same, write_module):
    digests = []
    for sources in ((METHOD_SOURCE, "FACTOR = 1"), (source, helpers)):
        write_module("methods", sources[0])
        write_module("helpers", sources[1])
        importlib.import_module("methods")
        digests.append(hash_source("methods:mine"))
    assert (digests[0] == digests[1]) == is_same


def test_users_module_is_stored_by_path_and_predicts_only_while_it_computes_the_same(flags, write_module, capsys):
    write_module("network", MODEL_SOURCE)
    arguments, images = [*flags, "--model=network:Net", "--workdir=run"], tiny.make_images_and_labels(5)[0]
    assert run_command(main, arguments) == 0
    assert "params.params.second.kernel" in load_file("run/model.safetensors")
    expected = jaxls.load_run("run")(images)

    write_module("network", MODEL_SOURCE.replace("images", "inputs"))
    assert_allclose(jaxls.load_run("run")(images), expected)
    assert_refused(main, arguments, "the source of network:Net changed", capsys)
    write_module("network", MODEL_SOURCE.replace("first", "third"))
    with pytest.raises(InputError, match=r"it has no params\.params\.third\.bias"):
        jaxls.load_run("run")
    write_module("network", MODEL_SOURCE.replace("relu", "sigmoid"))
    with pytest.raises(InputError, match="changed since run was trained, and its logits too"):
        jaxls.load_run("run")
