"""Rebuilds the model of a complete run from its workdir."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxls.data.preprocessing import Bins, ImagePreprocessor, Normalization, Preprocessor, VectorPreprocessor
from jaxls.errors import InputError
from jaxls.evaluation.evaluator import Evaluator
from jaxls.kernels.backend import XLA_BACKEND
from jaxls.models.layers import Classifier, ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest, ModelSpec
from jaxls.models.variables import ModelVariables
from jaxls.runtime.compute_policy import ComputePolicy, select_compute_policy
from jaxls.runtime.data_parallel import DataParallel
from jaxls.storage.fingerprints import list_changed_inputs
from jaxls.storage.schema import RunDescription
from jaxls.storage.workdir import Workdir

_PROBE_TOLERANCE = 0.01
_BIN_COLUMNS_KEY = "normalisation.bins.columns"


class StoredModel(NamedTuple):
    """Holds a complete run's model, and what its inputs and outputs require."""

    workdir: Workdir
    description: RunDescription
    result: dict[str, Any]  # the content of result.json
    spec: ModelSpec
    model: Classifier  # gives the structure; its own arrays are untrained
    variables: ModelVariables  # the trained arrays, on the host
    temperature: float
    preprocessor: Preprocessor
    policy: ComputePolicy  # what `model` was built for

    def create_evaluator(self, devices: Sequence[Any]) -> tuple[Evaluator, ModelVariables]:
        """Returns an evaluator on `devices`, and the variables replicated on them."""
        parallel = DataParallel(devices, compiler_options=self.policy.backend.get_compiler_options())
        return Evaluator(self.model, self.preprocessor, parallel, self.policy), parallel.replicate(self.variables)

    def create_single_evaluator(self, device: Any) -> tuple[Evaluator, ModelVariables]:
        """Returns an evaluator of one example at a time, and the variables on `device`.

        It has XLA's own convolutions, which a CPU traces and compiles five times as fast as those of the CPU backends.
        """
        model, policy = nnx.clone(self.model), ComputePolicy(XLA_BACKEND, self.policy.dtype, use_loops=False)
        model.set_attributes(compute=ComputeConfig(XLA_BACKEND, policy.dtype), raise_if_not_found=False)
        parallel = DataParallel([device])
        return Evaluator(model, self.preprocessor, parallel, policy, batch_size=1), parallel.replicate(self.variables)


def find_run(path: str | os.PathLike[str]) -> Workdir:
    """Returns the workdir of the complete run at `path`, or of the best run of the comparison at `path`."""
    workdir = Workdir(os.fspath(path))
    if (workdir.path / "comparison.json").exists():
        workdir = Workdir(workdir.path / "best")
        if not workdir.result.exists():
            raise InputError(
                f"{path} holds a comparison with no complete best/ run; run its command again, or name one of its runs"
            )
    if not workdir.description.exists():
        raise InputError(f"{path} holds no run")
    if not workdir.result.exists():
        raise InputError(f"the run in {path} is not complete; run its command again to finish it")
    return workdir


def load_stored_model(path: str | os.PathLike[str], policy: ComputePolicy | None = None) -> StoredModel:
    """Returns the model of a run.

    Args:
        path: The workdir of a complete run or comparison.
        policy: The backend and dtype to build the model for. The default suits the local devices.
    """
    workdir = find_run(path)
    description, result = workdir.read_description(), workdir.read_result()
    if "temperature" not in result:
        message = f"probabilities are uncalibrated until the run's training command rebuilds {workdir.predictions}"
        warnings.warn(message, stacklevel=4)
    settings, input_shape = description.settings, description.input_shape
    request = ModelRequest(settings["model"], settings["width"], description.architecture, description.legacy)
    spec = create_model_spec(request)
    policy = policy or select_compute_policy(
        settings["precision"], on_cpu=jax.default_backend() == "cpu", uses_backend=spec.family.uses_backend
    )
    normalization = _create_normalization_template(workdir, input_shape)
    sample = np.zeros((2, *input_shape[:-1], len(normalization.mean)), np.float32)
    model = spec.build(sample, len(description.class_names), ComputeConfig(policy.backend, policy.dtype), 0)
    template = ModelVariables.from_model(model, normalization)
    variables = workdir.read_variables(template, model.list_legacy_names())
    preprocessor = (
        VectorPreprocessor() if len(input_shape) == 1 else ImagePreprocessor((input_shape[0], input_shape[1]))
    )
    temperature = result.get("temperature", 1.0)
    stored = StoredModel(workdir, description, result, spec, model, variables, temperature, preprocessor, policy)
    if "probe_logits" in result and list_changed_inputs(
        description.fingerprints, spec.family.compute_fingerprints(request)
    ):
        evaluator, replicated = stored.create_evaluator(jax.local_devices())
        logits = evaluator.compute_probe_logits(replicated, tuple(description.stored_shape))
        expected = np.array(result["probe_logits"])
        if not np.linalg.norm(logits - expected) <= _PROBE_TOLERANCE * np.linalg.norm(expected):
            raise InputError(f"the source of {request.name} changed since {path} was trained, and its logits too")
    return stored


def _create_normalization_template(workdir: Workdir, input_shape: Sequence[int]) -> Normalization:
    """Returns zeros in the shapes of the stored normalization. Only the model file has the number of bins."""
    columns = workdir.read_model_arrays().get(_BIN_COLUMNS_KEY) if len(input_shape) == 1 else None
    zeros = np.zeros(input_shape[-1] if columns is None else len(columns), np.float32)
    return Normalization(zeros, zeros, None if columns is None else Bins(zeros.astype(np.int32), zeros, zeros))
