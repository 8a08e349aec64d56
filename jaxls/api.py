"""The commands as Python functions. They change no process-wide setting."""

import csv
import dataclasses
import functools
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import xxhash

from jaxls.cli.flags import parse_flags
from jaxls.cli.recipe import create_alternative_configs, create_comparison_configs, create_config, get_workdir_name
from jaxls.cli.stored_rules import find_rules
from jaxls.comparison.flags import ComparisonConfig
from jaxls.comparison.sweep import run_comparison
from jaxls.config import Config, slugify_name
from jaxls.data.dataset import Dataset
from jaxls.data.prepare import DataConfig, load_configured_dataset, prepare_dataset
from jaxls.data.rules import DataRules
from jaxls.data.sources.registry import TABLE_KEY
from jaxls.data.tensors import is_table
from jaxls.errors import InputError
from jaxls.inference.predictor import Predictor
from jaxls.report import pictures
from jaxls.report.comparison import write_report
from jaxls.runtime.console import log_info
from jaxls.runtime.distributed import is_primary_host, sync_hosts
from jaxls.training import trainer
from jaxls.training.objects import register_method, register_model


class ArrowStream(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type DatasetLike = str | os.PathLike[str] | Mapping[str, Any] | tuple[Any, Any] | ArrowStream

_ARRAYS_PREFIX = "arrays_"
_OBJECT_FLAGS = ("smoothing", "methods", "model")
# These flags configure the whole process, which is the caller's to do.
_PROCESS_FLAGS = {
    "compilation_cache": 'jax.config.update("jax_compilation_cache_dir", ...)',
    "distributed": "jax.distributed.initialize",
    "coordinator": "jax.distributed.initialize",
}


def train(dataset: DatasetLike, flagfile: str | os.PathLike[str] | None = None, **flags: Any) -> Predictor:
    """Trains a run, or resumes or reopens it, as `python -m jaxls.main` does.

    Args:
        dataset: A value of `--dataset`, a DataFrame, an Arrow table, (X, y), or arrays with the keys of an .npz file.
        flagfile: A flag file or a preset, which `flags` override.
        **flags: Any other flags. `smoothing` may also be a `Method`, and `model` a Flax module or its factory.

    Returns:
        The run, as `load_run` returns it. Its `result` is the content of result.json.

    Raises:
        InputError: If a flag or the data is invalid.
    """
    request = _Request(dataset, flagfile, flags, is_comparison=False)
    workdir = trainer.train(create_config(*request.resolve()), request.arrays)
    if is_primary_host():
        pictures.write_run_figures(workdir)
    sync_hosts()
    return Predictor(workdir.path)


def compare_methods(
    dataset: DatasetLike, flagfile: str | os.PathLike[str] | None = None, **flags: Any
) -> dict[str, Any]:
    """Runs or resumes a comparison, as `python -m jaxls.compare` does.

    Args:
        dataset: As `train` takes it.
        flagfile: A flag file or a preset, which `flags` override.
        **flags: Any other flags. `methods` is a list of specs and `Method` objects, and `learning_rate` may be a list.

    Returns:
        The content of summary.json. `load_run` takes its "workdir".

    Raises:
        InputError: If a flag or the data is invalid.
    """
    request = _Request(dataset, flagfile, flags, is_comparison=True)
    values, vectors = request.resolve()
    configs, alternatives = create_comparison_configs(values, vectors), create_alternative_configs(values, vectors)
    analysis, text = run_comparison(*configs, write_report, request.arrays, alternatives)
    log_info(f"\n{text}")
    return dict(analysis.summary)


class _Request:
    """Converts Python values to flags. Data and objects get names that change whenever their content does."""

    def __init__(
        self, dataset: Any, flagfile: str | os.PathLike[str] | None, flags: dict[str, Any], *, is_comparison: bool
    ) -> None:
        self.arrays = _convert_to_arrays(dataset)
        self._flags, self._is_comparison = flags, is_comparison
        arguments = [
            *([f"--flagfile={os.fspath(flagfile)}"] if flagfile else []),
            f"--dataset={os.fspath(dataset) if self.arrays is None else _ARRAYS_PREFIX}",
            *(
                f"--{name}={_format_value(value)}"
                for name, value in flags.items()
                if value is not None and name not in _OBJECT_FLAGS
            ),
        ]
        self._values, _ = parse_flags(arguments, *((ComparisonConfig, Config) if is_comparison else (Config,)))
        for name, alternative in _PROCESS_FLAGS.items():
            if self._values.get(name):
                raise InputError(f"{name} is a setting of the whole process; call {alternative} first instead")
        names = DataConfig.__dataclass_fields__.keys()
        self._data_config = Config(**{name: self._values[name] for name in self._values if name in names}).select(
            DataConfig
        )

    def resolve(self) -> tuple[dict[str, Any], Dataset | None]:
        """Returns the value of each flag that is set, by name, and the dataset if it is in memory."""
        resolve, is_comparison = functools.cache(self._resolve), self._is_comparison

        def get_name(rules: DataRules) -> str:
            values, dataset = resolve(rules)
            config = create_comparison_configs(values, dataset)[0] if is_comparison else create_config(values, dataset)
            return get_workdir_name(config, is_comparison=is_comparison)

        prefix = slugify_name(self._data_config.dataset)
        return resolve(find_rules(self._values, prefix, get_name, is_comparison=is_comparison))

    def _resolve(self, rules: DataRules) -> tuple[dict[str, Any], Dataset | None]:
        values, flags, dataset = dict(self._values), self._flags, None
        if self.arrays is not None:
            data_config = dataclasses.replace(self._data_config, image_size=None, resize=None)
            dataset = load_configured_dataset(data_config, arrays=self.arrays, rules=rules)
            digest = xxhash.xxh3_64_hexdigest(ascii(dataset.compute_fingerprints()).encode())
            values["dataset"] = _ARRAYS_PREFIX + digest
        get_dataset = functools.cache(lambda: prepare_dataset(self._data_config, arrays=self.arrays, rules=rules))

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
            if not self._is_comparison or type(methods) not in (list, tuple) or not methods:
                raise InputError("methods must be a non-empty list, and is an argument of compare_methods only")
            values["methods"] = tuple(map(get_spec, methods))
        return values, dataset


def _convert_to_arrays(dataset: Any) -> Mapping[str, Any] | None:
    """Returns data in memory as `load_dataset` takes it, or `None` for a name or a path."""
    if isinstance(dataset, str | os.PathLike):
        return None
    if is_table(dataset):
        return {TABLE_KEY: dataset}
    if isinstance(dataset, tuple) and len(dataset) == 2:
        return {"x_train": dataset[0], "y_train": dataset[1]}
    if not isinstance(dataset, Mapping):
        raise InputError(
            "dataset must be a name, a path or a dict with x_train and y_train, or else a DataFrame, an Arrow table "
            f"or (X, y), not {type(dataset).__name__}"
        )
    return dataset


def _format_value(value: Any) -> str:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    output = io.StringIO()
    csv.writer(output, lineterminator="").writerow(value)  # quotes a column's name that contains a comma
    return output.getvalue()
