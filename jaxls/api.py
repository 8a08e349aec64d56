"""The commands as Python functions. They change no process-wide setting."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from jaxls.cli.flags import parse_flags
from jaxls.cli.recipe import create_comparison_configs, create_config
from jaxls.comparison.flags import ComparisonConfig
from jaxls.comparison.sweep import run_comparison
from jaxls.config import Config
from jaxls.data.dataset import Dataset
from jaxls.data.prepare import DataConfig, prepare_dataset
from jaxls.data.sources.arrays import load_arrays
from jaxls.errors import InputError
from jaxls.inference.predictor import Predictor
from jaxls.report import pictures
from jaxls.report.comparison import write_report
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import is_primary_host, sync_hosts
from jaxls.training import trainer
from jaxls.training.objects import register_method, register_model

type DatasetLike = str | os.PathLike[str] | Mapping[str, Any]

# These flags configure the whole process, which is the caller's to do.
_PROCESS_FLAGS = {
    "compilation_cache": 'jax.config.update("jax_compilation_cache_dir", ...)',
    "distributed": "jax.distributed.initialize",
    "coordinator": "jax.distributed.initialize",
}


def train(dataset: DatasetLike, flagfile: str | os.PathLike[str] | None = None, **flags: Any) -> Predictor:
    """Trains a run, or resumes or reopens it, as `python -m jaxls.main` does.

    Args:
        dataset: A value of `--dataset`, or arrays with the keys of an .npz file.
        flagfile: A flag file or a preset, which `flags` override.
        **flags: Any other flags. `smoothing` may also be a `Method`, and `model` a Flax module or its factory.

    Returns:
        The run, as `load_run` returns it. Its `result` is the content of result.json.

    Raises:
        InputError: If a flag or the data is invalid.
    """
    request = _Request(dataset, flagfile)
    workdir = trainer.train(create_config(request.parse(flags, Config), request.dataset), request.arrays)
    if is_primary_host():
        pictures.write_run_figures(workdir)
    sync_hosts()
    return Predictor(workdir.path)


def compare_methods(
    dataset: DatasetLike, flagfile: str | os.PathLike[str] | None = None, **flags: Any
) -> dict[str, Any]:
    """Runs or resumes a comparison, as `python -m jaxls.compare` does.

    Args:
        dataset: A value of `--dataset`, or arrays with the keys of an .npz file.
        flagfile: A flag file or a preset, which `flags` override.
        **flags: Any other flags. `methods` is a list of specs and `Method` objects, and `learning_rate` may be a list.

    Returns:
        The content of summary.json. `load_run` takes its "workdir".

    Raises:
        InputError: If a flag or the data is invalid.
    """
    request = _Request(dataset, flagfile)
    configs = create_comparison_configs(request.parse(flags, ComparisonConfig, Config), request.dataset)
    analysis, text = run_comparison(*configs, write_report, request.arrays)
    log_info(f"\n{text}")
    return dict(analysis.summary)


class _Request:
    """Converts Python values to flags. Arrays and objects get names that change whenever their content does."""

    def __init__(self, dataset: DatasetLike, flagfile: str | os.PathLike[str] | None) -> None:
        self.arrays: Mapping[str, Any] | None = None
        self.dataset: Dataset | None = None
        if isinstance(dataset, Mapping):
            self.arrays, self.dataset = dataset, load_arrays(dataset)
            dataset = f"arrays_{xxhash.xxh3_64_hexdigest(ascii(self.dataset.compute_fingerprints()).encode())}"
        elif not isinstance(dataset, str | os.PathLike):
            raise InputError(
                f"dataset must be a name, a path or a dict with x_train and y_train, not {type(dataset).__name__}"
            )
        self._arguments = [
            *([f"--flagfile={os.fspath(flagfile)}"] if flagfile else []),
            f"--dataset={os.fspath(dataset)}",
        ]

    def parse(self, flags: dict[str, Any], *settings_types: type) -> dict[str, Any]:
        """Returns the value of each flag that is set, by name."""
        object_names = ("smoothing", "methods", "model")
        arguments = self._arguments + [
            f"--{name}={_format_value(value)}"
            for name, value in flags.items()
            if value is not None and name not in object_names
        ]
        values, _ = parse_flags(arguments, *settings_types)
        for name, alternative in _PROCESS_FLAGS.items():
            if values.get(name):
                raise InputError(f"{name} is a setting of the whole process; call {alternative} first instead")

        @functools.cache
        def get_dataset() -> Dataset:
            names = DataConfig.__dataclass_fields__.keys()
            config = Config(**{name: value for name, value in values.items() if name in names})
            return prepare_dataset(config.select(DataConfig), arrays=self.arrays)

        def get_spec(method: Any) -> str:
            return method if isinstance(method, str) else register_method(method, get_dataset())

        if (model := flags.get("model")) is not None:
            is_name = isinstance(model, str | os.PathLike)
            values["model"] = (
                os.fspath(model) if is_name else register_model(model, get_dataset(), values.get("image_size"))
            )
        if (method := flags.get("smoothing")) is not None:
            values["smoothing"] = get_spec(method)
        if (methods := flags.get("methods")) is not None:
            if ComparisonConfig not in settings_types or type(methods) not in (list, tuple) or not methods:
                raise InputError("methods must be a non-empty list, and is an argument of compare_methods only")
            values["methods"] = tuple(map(get_spec, methods))
        return values


def _format_value(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | np.ndarray) else str(value)
