"""The directory in which a run keeps everything."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import filelock
import numpy as np
import safetensors.numpy
import xxhash
from etils import epath

from jaxls import files
from jaxls.errors import DamagedFileError, InputError
from jaxls.evaluation import class_results
from jaxls.evaluation.metrics import Predictions
from jaxls.evaluation.per_example import PerExampleMetrics, compute_log_probabilities
from jaxls.models.variables import ModelVariables
from jaxls.runtime.distributed import is_primary_host, run_on_primary_host
from jaxls.settings import format_flag_file
from jaxls.storage import schema
from jaxls.storage.schema import Description, NamedArrays, Origin, RunDescription


def read_description[Record: Description](record_type: type[Record], path: epath.Path) -> Record:
    try:
        return schema.decode_record(record_type, files.read_json(path), path.parent)
    except TypeError as error:
        raise InputError(f"{path} is not from a jaxls run") from error


def check_settings_match(
    path: epath.Path, settings: dict[str, Any], defaults: dict[str, Any], description: Description
) -> None:
    """Refuses `settings` that differ from those stored in `path`. `defaults` stand for flags that were added since."""
    stored = defaults | description.settings
    if description.legacy:
        settings, stored = map(schema.resolve_legacy_defaults, (settings, stored))
    differences = [
        f"--{name} is {value} here and {stored[name]} there"
        for name, value in settings.items()
        if value != stored[name]
    ]
    if differences:
        raise InputError(f"{path} holds other settings: {'; '.join(differences)}. Choose another --workdir")


@contextlib.contextmanager
def lock_directory(directory: epath.Path) -> Iterator[None]:
    """On the primary host, creates `directory` and locks a local one. The lock is released if the process dies."""
    with contextlib.ExitStack() as stack:
        if is_primary_host():
            directory.mkdir(parents=True, exist_ok=True)
            if not files.is_remote(directory):
                try:
                    stack.enter_context(filelock.FileLock(directory / ".lock", blocking=False))
                except filelock.Timeout as error:
                    raise InputError(f"{directory} is busy: another run is using it") from error
        yield


class Workdir:
    """Its `write_` methods do nothing on hosts other than the primary one."""

    def __init__(self, path: str | epath.Path) -> None:
        self.path = path = files.resolve_path(path)
        self.description = path / "run.json"
        self.flags = path / "run.flags"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.profile = path / "profile"
        self.soft_labels_by_epoch = path / "soft_labels_by_epoch"
        self.model = path / "model.safetensors"
        self.predictions = path / "predictions.npz"
        self.ensemble = path / "ensemble"
        self.test_predictions = path / "test_predictions.csv"
        self.test_recalls = path / "test_recalls.csv"
        self.test_confusions = path / "test_confusions.csv"
        self.divergence = path / "diverged.txt"
        self.suspects = path / "suspects.csv"
        self.soft_labels = path / "soft_labels.npy"
        self.result = path / "result.json"
        self.curves_figure = path / "curves.png"
        self.confusions_figure = path / "confusions.png"
        self.soft_labels_figure = path / "soft_labels.png"

    def check_settings(self, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Refuses a directory that holds a run of other `settings`, or files that this one would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--workdir={self.path} is a file, not a directory")
        if self.description.exists():
            check_settings_match(self.path, settings, defaults, self.read_description())
            return
        # Event files have unique names, so a user's own may stay.
        for path in vars(self).values():
            if path not in (self.path, self.tensorboard) and path.exists():
                raise InputError(f"{path} exists but is not from a jaxls run; choose another --workdir")

    def read_description(self) -> RunDescription:
        return read_description(RunDescription, self.description)

    def read_origin(self) -> Origin:
        return self.read_description().origin if self.description.exists() else Origin()

    def read_history(self) -> list[dict[str, Any]]:
        """Returns a record for each epoch of a complete run, or none if metrics.jsonl was deleted."""
        if not self.metrics.exists():
            return []
        epochs = self.read_description().settings["epochs"]
        with contextlib.suppress(ValueError):
            history = [json.loads(line) for line in self.metrics.read_text().splitlines()]
            if len(history) == epochs:
                return history
        raise DamagedFileError(f"{self.metrics} is damaged")

    def read_predictions(self) -> Predictions | None:
        if not self.predictions.exists():
            return None
        with contextlib.suppress(DamagedFileError):
            predictions = files.read_arrays(self.predictions)
            if {"test_logits", "test_labels", "features", "feature_labels"} <= set(predictions):
                return predictions
        raise DamagedFileError(f"{self.predictions} is damaged; the run's training command rebuilds it")

    def read_ensemble_logits(self) -> np.ndarray | None:
        """Returns the log of the mean (N, K) test probabilities of the ensemble, unless a member is missing."""
        paths = list(self.ensemble.glob("[0-9]*.npy")) if self.ensemble.exists() else []
        if not paths or len(paths) != self.read_description().settings["ensemble_size"]:
            return None
        members = (compute_log_probabilities(files.read_arrays(path)) for path in sorted(paths))
        return (functools.reduce(np.logaddexp, members) - np.log(len(paths))).astype(np.float32)

    def read_stored_result(self) -> dict[str, Any]:
        """Returns result.json without migrating it."""
        result = files.read_json(self.result)
        if not isinstance(result, dict) or "params_sha256" not in result:
            raise DamagedFileError(f"{self.result} is damaged")
        return result

    def read_result(self, *, use_predictions: bool = True) -> dict[str, Any]:
        """A result of format 1 may need predictions.npz for its temperature, and has none without that file."""
        read_predictions = self.read_predictions if use_predictions else lambda: None
        return schema.migrate_result(self.read_stored_result(), self.read_description().settings, read_predictions)

    def read_model_arrays(self, *, verify: bool = True) -> NamedArrays:
        """With `verify`, the file must match the checksum in result.json."""
        content = self.model.read_bytes()
        with contextlib.suppress(safetensors.SafetensorError):
            arrays = safetensors.numpy.load(content)
            if not verify or _matches_result(content, arrays, self.read_stored_result()):
                return arrays
        raise DamagedFileError(f"{self.model} is damaged; the run's training command rebuilds it from a checkpoint")

    def read_variables(
        self, template: ModelVariables, legacy_names: Mapping[str, str], *, verify: bool = True
    ) -> ModelVariables:
        arrays = self.read_model_arrays(verify=verify)
        try:
            return schema.decode_arrays(arrays, template, schema.VARIABLE_KEYS, legacy_names)
        except ValueError as error:
            raise InputError(f"{self.model} is of another model, whose code may have changed: {error}") from error

    @run_on_primary_host
    def write_description(self, description: RunDescription, other_flags: dict[str, Any]) -> None:
        """Writes run.json, and run.flags with the settings and `other_flags`."""
        files.write_json(self.description, schema.encode_record(description))
        settings = schema.resolve_legacy_defaults(description.settings) if description.legacy else description.settings
        files.write_bytes(self.flags, format_flag_file(settings | other_flags).encode(errors="replace"))

    @run_on_primary_host
    def write_training_outputs(self, soft_labels: np.ndarray, suspects: list[list[Any]]) -> None:
        files.write_arrays(self.soft_labels, soft_labels)
        if not self.suspects.exists():  # the user may have annotated it
            files.write_csv(self.suspects, suspects)

    @run_on_primary_host
    def write_ensemble_member(self, epoch: int, logits: np.ndarray) -> None:
        self.ensemble.mkdir(exist_ok=True)
        files.write_arrays(self.ensemble / f"{epoch}.npy", logits)

    @run_on_primary_host
    def write_test_tables(
        self, values: PerExampleMetrics, example_names: list[str], class_names: Sequence[str]
    ) -> None:
        """Writes the tables that do not exist; the user may have annotated the others."""
        tables = {
            self.test_predictions: class_results.list_predictions(values, example_names, class_names),
            self.test_recalls: class_results.list_class_recalls(values, class_names),
            self.test_confusions: class_results.list_confusions(values, class_names),
        }
        for path, rows in tables.items():
            if not path.exists():
                files.write_csv(path, rows)

    @run_on_primary_host
    def write_model_arrays(self, arrays: NamedArrays) -> None:
        files.write_bytes(self.model, safetensors.numpy.save(arrays))

    @run_on_primary_host
    def write_result(self, result: dict[str, Any], predictions: Predictions) -> None:
        """result.json comes last: its presence says that the run is complete."""
        files.write_arrays(self.predictions, predictions)
        files.write_json(self.result, result | {"model_checksum": files.compute_checksum(self.model)})


def _matches_result(content: bytes, arrays: NamedArrays, result: dict[str, Any]) -> bool:
    if "model_checksum" in result:
        return xxhash.xxh3_64_hexdigest(content) == result["model_checksum"]
    # Format 1 hashes only the parameters, but these other arrays are never zero in bulk.
    nonzero_arrays = [value for name, value in arrays.items() if name.endswith(("variance", "deviation", "whitening"))]
    return schema.hash_params(arrays) == result["params_sha256"] and all(
        np.mean(each == 0) < 0.25 for each in nonzero_arrays
    )
