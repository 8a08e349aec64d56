"""Finds the data rules of the stored run or comparison that a command continues. Some defaults depend on them."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from jaxls import files
from jaxls.data.rules import CURRENT_RULES, DataRules
from jaxls.errors import InputError
from jaxls.storage.schema import ComparisonDescription, Description, RunDescription
from jaxls.storage.workdir import read_description


def find_rules(
    values: Mapping[str, Any], dataset_prefix: str, get_workdir_name: Callable[[DataRules], str], *, is_comparison: bool
) -> DataRules:
    """Returns the rules of the stored run that the flags in `values` continue, or else those of a new run.

    Args:
        values: The flags that are set.
        dataset_prefix: The start of the dataset's name in a default workdir.
        get_workdir_name: Returns the name of the default workdir that the flags give under some rules.
        is_comparison: Whether the flags are those of a comparison.
    """
    if workdir := values.get("workdir"):
        return _read_rules(files.resolve_path(workdir), is_comparison) or CURRENT_RULES
    prefix = ("compare-" if is_comparison else "") + dataset_prefix
    parent = files.resolve_path("runs")
    paths = [path for path in parent.iterdir() if path.name.startswith(prefix)] if parent.is_dir() else []
    rules_by_name = {path.name: _read_rules(path, is_comparison) for path in paths}
    for rules in filter(None, set(rules_by_name.values()) - {CURRENT_RULES}):
        with contextlib.suppress(InputError):  # the data may be of a kind that those rules refuse
            if rules_by_name.get(get_workdir_name(rules)) == rules:
                return rules
    return CURRENT_RULES


def _read_rules(directory: epath.Path, is_comparison: bool) -> DataRules | None:
    record_type: type[Description] = ComparisonDescription if is_comparison else RunDescription
    path = directory / ("comparison.json" if is_comparison else "run.json")
    with contextlib.suppress(InputError, OSError):  # opening the workdir reports it
        return read_description(record_type, path).rules if path.exists() else None
    return None
