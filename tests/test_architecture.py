"""Imports point one way, and each extension point takes one registry entry, as docs/architecture.md says."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tiny

import jaxls
from jaxls import compare
from jaxls.cli.command import run_command
from jaxls.data.dataset import Dataset, Split
from jaxls.data.sources.registry import DATA_SOURCES
from jaxls.data.sources.source import DataSource
from jaxls.evaluation.metrics import METRICS, Metric
from jaxls.models.layers import Classifier, Head
from jaxls.models.registry import MODEL_FAMILIES
from jaxls.models.spec import ModelFamily, ModelSpec
from jaxls.smoothing.registry import METHODS
from jaxls.tracking.registry import TRACKERS
from jaxls.tracking.tracker import Tracker

PACKAGE = Path(jaxls.__file__).parent
# A layer imports only itself and later ones. Modules that share a layer do not import each other.
LAYERS = [
    {"__init__"},
    {"main", "compare", "predict", "export", "api"},
    {"cli"},
    {"report"},
    {"comparison"},
    {"config"},
    {"training"},
    {"inference"},
    {"tracking"},
    {"storage"},
    {"evaluation"},
    {"models"},
    {"data"},
    {"runtime"},
    {"kernels", "settings"},
    {"smoothing"},
    {"files", "source_hash"},
    {"caches", "tables", "user_code"},
    {"errors"},
]
CONFIG_IMPORTERS = ("main.py", "compare.py", "api.py", "cli/recipe.py", "comparison/", "training/trainer.py")


def list_imported_modules(path):
    """Returns the top-level names in the package that `path` imports, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("jaxls.")}


def test_imports_follow_the_layers():
    ranks = {name: rank for rank, names in enumerate(LAYERS) for name in names}
    violations = []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        importer = name.split("/")[0].removesuffix(".py")
        for imported in list_imported_modules(path) - {importer}:
            if not (name.startswith(CONFIG_IMPORTERS) if imported == "config" else ranks[importer] < ranks[imported]):
                violations.append(f"{name} imports {imported}")
    assert violations == []


def test_progress_bar_imports_no_model_or_dataset():
    script = "import sys, jaxls.tracking.progress; print(*(name for name in sys.modules if name.startswith('jaxls.')))"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[1] for name in modules} == {"errors", "runtime", "tracking"}


class MeanColor(Classifier):
    def __init__(self, num_classes):
        self.head = Head(np.zeros((3, num_classes)))

    def compute_features(self, images):
        return images.mean((1, 2))


def load_colors(name, options):
    train, test = (Split.from_arrays(*tiny.make_images_and_labels(count, seed=count)) for count in (96, 60))
    return Dataset(train, test, ("red", "green", "blue"))


def test_new_method_model_source_metric_and_tracker_each_need_one_registry_entry(monkeypatch):
    calls = []

    class RecordingTracker(Tracker):
        def log_config(self, settings):
            calls.append(settings["model"])

        def log_metrics(self, record):
            calls.append(record["epoch"])

        def log_summary(self, result):
            calls.append("test_max_nll" in result)

        def close(self):
            calls.append("closed")

    family = ModelFamily(
        lambda name: name == "mean_color",
        lambda request: ModelSpec(family, lambda sample, num_classes, compute, seed: MeanColor(num_classes)),
    )
    metric = Metric(
        "test_max_nll",
        "max_nll",
        "Worst NLL",
        "The largest.",
        lambda values: float(values.nll.max()),
        is_fraction=False,
    )
    monkeypatch.setitem(METHODS, "strong", lambda: jaxls.uniform(0.5))
    monkeypatch.setitem(MODEL_FAMILIES, "mean_color", family)
    monkeypatch.setitem(
        DATA_SOURCES, "colors", DataSource(lambda name: name == "colors", load_colors, names=("colors",))
    )
    monkeypatch.setitem(METRICS, "max_nll", metric)
    monkeypatch.setitem(TRACKERS, "recording", lambda workdir, history: RecordingTracker())

    flags = [
        "--dataset=colors",
        "--model=mean_color",
        "--epochs=2",
        "--batch_size=24",
        "--workdir=study",
        "--notune",
        "--nobest",
    ]
    assert run_command(compare.main, [*flags, "--methods=hard", "--methods=strong", "--seeds=2"]) == 0
    assert calls == ["mean_color", 1, 2, True, "closed"] * 4
    assert json.loads(Path("study/summary.json").read_text())["methods"][1]["measures"]["max_nll"]["low"] is not None
    assert "Worst NLL" in Path("study/report.html").read_text(encoding="utf-8")
    images, labels = tiny.make_images_and_labels(60, seed=2)
    assert np.mean(jaxls.load_run("study/strong-seed0")(images).argmax(1) == labels) > 0.7
