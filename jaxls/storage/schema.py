"""Every stored key, the format's version, and the migrations from earlier formats.

Migrations happen in memory, on reading. The names of a model's layers, of an optimizer's state and of a method's state
are stored as they are; tests/fixtures/stored_keys.json pins them.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxls.data.rules import CURRENT_RULES, FORMAT_2_RULES, DataRules
from jaxls.errors import InputError
from jaxls.evaluation.extra_metrics import list_metric_settings
from jaxls.evaluation.metrics import Predictions, calibrate

FORMAT_VERSION = 3

# The stored name of each field of a record, and the table of the record in that field, if any.
type KeyTable = Mapping[str, tuple[str, KeyTable | None]]
type NamedArrays = dict[str, np.ndarray]

_NORMALIZATION_KEYS: KeyTable = {
    "mean": ("mean", None),
    "std": ("deviation", None),
    "bins": ("bins", {name: (name, None) for name in ("columns", "low", "high")}),
}
VARIABLE_KEYS: KeyTable = {
    "params": ("params", None),
    "batch_stats": ("statistics", None),
    "frozen": ("frozen", None),
    "normalization": ("normalisation", _NORMALIZATION_KEYS),
}
STATE_KEYS: KeyTable = {
    "step": ("step", None),
    "seed": ("seed", None),
    "variables": ("weights", VARIABLE_KEYS),
    "opt_state": ("optimizer", None),
    "method_state": ("smoothing", None),
    "margins": ("margins", None),
    "metric_sums": ("totals", {name: (name, None) for name in ("loss", "nll", "accuracy")}),
    "finite_step_count": ("finite_steps", None),
    "averages": ("averages", None),
    "pruning": ("pruning", {name: (name, None) for name in ("recent_margins", "visit_counts", "margin_totals")}),
}


class Origin(NamedTuple):
    """What was decided when a run or a comparison began, and holds when it is resumed or extended."""

    legacy: bool = False  # whether it began in format 1, and reads its data as jaxls/data/legacy.py describes
    batch_size: int | None = None  # as fitted to the devices and the data of that time
    rules: DataRules = CURRENT_RULES


@dataclasses.dataclass(frozen=True)
class Description:
    """What runs and comparisons both store. Field names are the stored keys."""

    settings: dict[str, Any]  # the recipe's flags
    legacy: bool
    batch_size: int | None
    rules: DataRules

    @property
    def origin(self) -> Origin:
        return Origin(self.legacy, self.batch_size, self.rules)


@dataclasses.dataclass(frozen=True)
class ComparisonDescription(Description):
    """The content of comparison.json. The defaults are those of format 1."""

    tune: bool = False
    folds: int = 1
    alternatives: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # other models' `settings`


@dataclasses.dataclass(frozen=True)
class RunDescription(Description):
    """The content of run.json."""

    class_names: list[str]
    stored_shape: list[int]  # of an example before preprocessing
    input_shape: list[int]
    pixel_range: list[int] | None  # `None` if `legacy`
    architecture: dict[str, Any] | None
    fingerprints: dict[str, str]
    data_fingerprint: str | None = None  # format 1's only fingerprint
    table_encoding: dict[str, Any] | None = None  # how a table's columns become features


@dataclasses.dataclass
class LoopProgress:
    """What a checkpoint holds beside the arrays. Field names are the stored keys."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # a record for each finished epoch
    seconds: float = 0  # of training in the current epoch
    input_seconds: float = 0  # the part of that spent waiting for data


def check_format(version: Any, path: Any) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}; use a newer one")


def encode_record(record: Description | LoopProgress) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}


def decode_record[Record: Description | LoopProgress](record_type: type[Record], content: Any, path: Any) -> Record:
    """Takes the JSON `content` of `path`, of any format.

    Raises:
        InputError: If the format is newer than this release.
        TypeError: If `content` is not such a record.
    """
    if not isinstance(content, dict) or "format_version" not in content:
        raise TypeError(f"{path} has no format_version")
    check_format(content["format_version"], path)
    if content["format_version"] == 1:
        content = content | {"legacy": True, "batch_size": None, "pixel_range": None, "fingerprints": {}}
    names = {field.name for field in dataclasses.fields(record_type)}
    if "rules" in names:
        rules = FORMAT_2_RULES if content["format_version"] <= 2 else DataRules(**content.get("rules"))  # type: ignore[arg-type]
        content = content | {"rules": rules}
    return record_type(**{name: value for name, value in content.items() if name in names})  # type: ignore[return-value]


def resolve_legacy_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Spells out the defaults of format 1 that have changed."""
    return settings | {"flip": settings["dataset"] != "digits"} if settings["flip"] is None else settings


def migrate_result(
    result: dict[str, Any], settings: Mapping[str, Any], read_predictions: Callable[[], Predictions | None]
) -> dict[str, Any]:
    """Takes the content of result.json. Format 1 had a temperature only from a validation split, even a noisy one."""
    if "metric_settings" not in result:
        result = result | {"metric_settings": list_metric_settings(result["measures"])}
    if "temperature_split" in result:
        return result
    has_noisy_validation = settings["validation_fraction"] and "noise_memorised" in result
    if "temperature" in result and not has_noisy_validation:
        return result | {"temperature_split": "validation"}
    predictions = read_predictions()
    return result if predictions is None else result | calibrate(predictions, use_validation=False)


def encode_arrays(tree: Any, keys: KeyTable | None) -> NamedArrays:
    """Returns copies on the host, by stored name. A field that `keys` lacks raises `KeyError`."""
    return {_make_name(path, keys): np.array(leaf, order="C") for path, leaf in jax.tree.leaves_with_path(tree)}


def decode_arrays[Tree](arrays: NamedArrays, template: Tree, keys: KeyTable, legacy_names: Mapping[str, str]) -> Tree:
    """Returns the stored `arrays` in the structure of `template`, whose empty leaves need not be stored.

    `legacy_names` are a model's. They rename the ends of the names that format 1 stored by position.

    Raises:
        ValueError: If an array is missing, has another shape, or is left over.
    """
    names = {_make_name(path, keys) for path, _ in jax.tree.leaves_with_path(template)}

    def migrate_name(name: str) -> str:
        suffix = ".".join(name.split(".")[-2:])
        return name if name in names else name.removesuffix(suffix) + legacy_names.get(suffix, suffix)

    arrays = {migrate_name(name): value for name, value in arrays.items()}

    def find_array(path: Any, leaf: Any) -> np.ndarray:
        value = arrays.get(name := _make_name(path, keys), None if leaf.size else leaf)
        if value is None or np.shape(value) != leaf.shape:
            raise ValueError(f"it has no {name} of shape {leaf.shape}")
        return np.asarray(value, leaf.dtype)

    tree = jax.tree.map_with_path(find_array, template)
    # Format 1 may hold a step count of Muon's that is no longer used.
    if unused_names := {name for name in arrays.keys() - names if not name.startswith("optimizer.")}:
        raise ValueError(f"it also has {min(unused_names)}")
    return tree


def hash_arrays(arrays: NamedArrays) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(arrays.items()):
        digest.update(name.encode() + np.asarray(value).tobytes())
    return digest.hexdigest()


def hash_params(model_arrays: NamedArrays, legacy_names: Mapping[str, str] | None = None) -> str:
    """Returns the `params_sha256` of a model file's arrays. With a model's `legacy_names`, it is that of format 1."""
    old_names = {name: old_name for old_name, name in (legacy_names or {}).items()}
    params = {name.removeprefix("params."): value for name, value in model_arrays.items() if name.startswith("params.")}
    return hash_arrays({old_names.get(name, name): value for name, value in params.items()})


def _make_name(path: Any, keys: KeyTable | None) -> str:
    parts = []
    for entry in path:
        part = jax.tree_util.keystr((entry,), simple=True)
        if keys is not None:
            part, keys = keys[part]
        parts.append(part)
    return ".".join(parts)
