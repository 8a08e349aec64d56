import gc
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# These tests spend their time compiling, not computing.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(50_000)  # as the commands do


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_compilation_cache(tmp_path_factory):
    """For this process and those that it starts."""
    directory = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", directory)


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, tmp_path_factory, monkeypatch):
    """No test reads the user's directories or reaches past loopback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXLS_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("temporary")))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each process compiles the package again
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, Path(__file__).parents[:2])))
    monkeypatch.setattr("jaxls.data.sources.cifar.BASE_URL", "not-a-url")


@pytest.fixture(scope="session")
def flags(tmp_path_factory):
    import tiny

    return tiny.write_dataset_and_get_flags(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def reference_run(flags, tmp_path_factory):
    """An uninterrupted run on four devices, with a checkpoint at each of its last three steps."""
    from jaxls.cli.command import run_command
    from jaxls.main import main

    directory = tmp_path_factory.mktemp("run")
    assert run_command(main, [*flags, f"--workdir={directory}", "--checkpoint_seconds=0"]) == 0
    return directory


@pytest.fixture(autouse=True)
def _skip_figures(request, monkeypatch):
    """Drawing takes longer than a tiny run. Tests that are marked `figures`, or that start a process, still draw."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("jaxls.report.pictures.write_run_figures", lambda workdir: None)
        monkeypatch.setattr("jaxls.report.page.render_svg", lambda *arguments: "")
        monkeypatch.setattr("jaxls.report.page.page_figures", mock.MagicMock(format_class_labels=list))


@pytest.fixture(autouse=True)
def _unload_temporary_modules(tmp_path):
    """Several tests write modules of the same name."""
    earlier_names = set(sys.modules)
    yield
    for name in sys.modules.keys() - earlier_names:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
