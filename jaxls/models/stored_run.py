"""The model family for `--model=RUN`: the backbone of a complete run, with a new head."""

import os
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax import nnx

from jaxls import files
from jaxls.data.preprocessing import Normalization
from jaxls.errors import DamagedFileError, InputError
from jaxls.models.hub import Tensors
from jaxls.models.layers import Classifier, ComputeConfig, to_device_array
from jaxls.models.spec import ModelFamily, ModelRequest, ModelSpec

# The key of `ModelSpec.architecture` that holds the settings of the first run in a chain of runs.
SOURCE_KEY = "source_run"
# The stored names of storage/schema.py, which is in a higher layer.
_COLLECTIONS = {nnx.Param: "params", nnx.BatchStat: "statistics", nnx.Variable: "frozen"}
_NORMALIZATION_KEYS = ("normalisation.mean", "normalisation.deviation")


def _is_run(name: str) -> bool:
    paths = (os.path.join(os.path.expanduser(name), file_name) for file_name in ("run.json", "comparison.json"))
    return files.is_remote(name) or any(map(os.path.isfile, paths))


def _find_run_directory(name: str) -> epath.Path:
    path = files.resolve_path(name)
    return path / "best" if (path / "comparison.json").exists() else path


def _read_run(name: str) -> tuple[dict[str, Any], Tensors]:
    """Returns the value for `SOURCE_KEY`, and the run's arrays by stored name."""
    directory = _find_run_directory(name)
    if not all((directory / file_name).exists() for file_name in ("run.json", "result.json")):
        raise InputError(f"--model={name} requires a complete run in {directory}; run its command again to finish it")
    description, result = (files.read_json(directory / file_name) for file_name in ("run.json", "result.json"))
    model_path = directory / "model.safetensors"
    try:
        source = (description["architecture"] or {}).get(SOURCE_KEY) or {
            "request": [
                description["settings"]["model"],
                description["settings"]["width"],
                description["architecture"],
            ],
            "input_shape": description["input_shape"],
        }
        if "model_checksum" in result and result["model_checksum"] != files.compute_checksum(model_path):
            raise DamagedFileError(f"{model_path} is damaged; the run's training command rebuilds it")
        return source, safetensors.numpy.load(model_path.read_bytes())
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedFileError(f"the run in {directory} is damaged, or is not from jaxls ({error})") from error


def _create_spec(request: ModelRequest) -> ModelSpec:
    from jaxls.models import registry  # imported lazily, because it imports this module

    name, tensors = request.name, None
    if request.width != 1:
        raise InputError(f"--width={request.width} cannot change the model of the run {name}")
    if request.architecture:
        source = request.architecture[SOURCE_KEY]
    else:
        source, tensors = _read_run(name)
    source_request, source_shape = ModelRequest(*source["request"]), source["input_shape"]
    family = registry.find_request_family(source_request)
    if family.is_user_code or len(source_shape) != 3:
        raise InputError(f"--model={name} requires a built-in or pretrained image model, not {source_request.name}")
    source_spec = family.create_spec(source_request)

    def build_model(sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        if sample.shape[-1] != source_shape[-1]:
            raise InputError(f"the run {name} was trained on grayscale images, but --dataset has color images")
        if not source_request.architecture:  # a built-in model's stem depends on the size of its sample
            sample = np.zeros((1, *source_shape), np.float32)
        model = source_spec.build(sample, num_classes, compute, seed)
        if tensors is not None:
            _load_backbone(model, tensors, name)
        return model

    mean_key, std_key = _NORMALIZATION_KEYS
    normalization = None if tensors is None else Normalization(tensors[mean_key], tensors[std_key])
    return ModelSpec(FAMILY, build_model, {SOURCE_KEY: source}, normalization)


def _load_backbone(model: Classifier, tensors: Tensors, name: str) -> None:
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable) and path[0] != "head":
            collection = next(value for kind, value in _COLLECTIONS.items() if isinstance(variable, kind))
            key = ".".join(map(str, (collection, *path)))
            if key not in tensors or tensors[key].shape != variable.shape:
                raise DamagedFileError(f"the model of the run {name} has no {key} of shape {variable.shape}")
            variable.set_value(to_device_array(tensors[key]))


def _compute_fingerprints(request: ModelRequest) -> dict[str, str]:
    """Omits a run that was deleted, because a completed run does not need it."""
    path = _find_run_directory(request.name) / "model.safetensors"
    return {f"the weights of {request.name}": files.compute_checksum(path)} if path.exists() else {}


FAMILY = ModelFamily(
    _is_run, _create_spec, compute_fingerprints=_compute_fingerprints, is_path=_is_run, is_pretrained=True
)
