import jax
import pytest

from benchmarks.gpu_target import get_gpu_devices
from jaxls.models.registry import create_model_spec
from tests.gpu.pretrained_architectures import ARCHITECTURES


@pytest.fixture(autouse=True, scope="module")
def _use_default_gpu_compiler():
    """Without the CUDA plugin, this fails every test."""
    get_gpu_devices()
    settings = {"jax_disable_most_optimizations": False, "jax_enable_compilation_cache": False}
    earlier_settings = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in earlier_settings.items():
        jax.config.update(name, value)


@pytest.fixture(autouse=True)
def _mock_pretrained_files(monkeypatch):
    """A pretrained model is built from its architecture, as it is for a stored run, and no file is read."""

    def create_spec(request):
        return create_model_spec(request._replace(architecture=ARCHITECTURES.get(request.name)))

    monkeypatch.setattr("jaxls.training.trainer.create_model_spec", create_spec)
    monkeypatch.setattr("jaxls.models.hub.find_file", lambda *arguments, **options: None)
