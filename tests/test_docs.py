"""The docs' Python examples run, and their tables are complete."""

import dataclasses
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxls.config import Config
from jaxls.smoothing.registry import METHODS, build_method

ROOT = Path(__file__).parents[1]


def list_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run_page(page):
    names = {"__name__": "example"}
    with jax.numpy_rank_promotion("allow"):
        for example in list_examples(page):
            exec(example, names)
    return names


def test_readme_example_gives_a_finite_loss():
    assert np.isfinite(run_page("README.md")["loss"])


@pytest.mark.parametrize("page", ["docs/nnx.md", "docs/linen.md"])
def test_loop_example_with_ols_learns_soft_labels(page):
    soft_labels = run_page(page)["soft_labels"]
    assert soft_labels.shape == (10, 10)
    assert (np.diagonal(soft_labels) > 0.4).all()


@pytest.mark.parametrize(
    ("index", "spec", "max_line_count"), [(0, "neighbors,epsilon=0.2", 3), (1, "by_error_rate", 24)]
)
def test_custom_method_example_in_the_current_directory_loads_and_smooths(
    index, spec, max_line_count, tmp_path, monkeypatch
):
    source = list_examples("docs/custom-methods.md")[index]
    assert len(source[source.index("def ") :].splitlines()) <= max_line_count
    Path(f"custom{index}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    method = build_method(f"custom{index}:{spec}")
    _, state = method.loss(method.init(4), np.eye(4), np.array([0, 0, 2, 2]))
    targets = method.targets(method.end_epoch(state), 0)
    assert 0.5 < targets[0] < 1
    assert np.isclose(targets.sum(), 1)


def test_every_method_and_flag_is_documented():
    methods, training = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("methods.md", "training.md"))
    assert [name for name in METHODS if f"| `{name}` |" not in methods] == []
    assert [field.name for field in dataclasses.fields(Config) if f"`--{field.name}`" not in training] == []
