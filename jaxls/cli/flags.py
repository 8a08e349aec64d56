"""Parses a command line into the values of settings dataclasses."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any

from absl import flags

from jaxls.cli.flag_files import PRESET_DIRECTORY, expand_flag_files
from jaxls.errors import InputError, make_unknown_name_error


class _FractionParser(flags.FloatParser):
    """Parses a float, or a fraction such as 8/255."""

    def convert(self, argument: Any) -> float:
        numerator, _, denominator = str(argument).partition("/")
        return float(numerator) / (float(denominator or 1) or float("nan"))


_DEFINE_FLAG_BY_TYPE: dict[Any, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: lambda *arguments, **keywords: flags.DEFINE(_FractionParser(), *arguments, **keywords),
    bool: flags.DEFINE_bool,
    tuple[str, ...]: flags.DEFINE_multi_string,
}


def is_help_request(arguments: Sequence[str]) -> bool:
    """Returns whether `arguments` contain a help flag."""
    return bool({"-h", "--help", "--helpshort", "--helpfull"} & set(arguments))


def parse_flags(
    arguments: Sequence[str], *settings_types: type, allow_positional: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Parses a command line, including its flag files.

    Args:
        arguments: The command line, without the program name.
        *settings_types: Dataclasses whose fields define the flags.
        allow_positional: Whether to accept arguments that are not flags.

    Returns:
        The values of the flags that were set, by name, and the positional arguments.
    """
    flag_values = flags.FlagValues()  # a private registry, without other libraries' flags
    for field in _list_fields(settings_types):
        flag_type = field.type if field.type in _DEFINE_FLAG_BY_TYPE else typing.get_args(field.type)[0]
        _DEFINE_FLAG_BY_TYPE[flag_type](field.name, None, field.metadata["help"], flag_values=flag_values)
    arguments = list(expand_flag_files(arguments))
    for argument, next_argument in zip(arguments, [*arguments[1:], "--"], strict=False):
        name = argument.removeprefix("--")
        requires_value = name != argument and name in flag_values and not flag_values[name].boolean
        if requires_value and next_argument.startswith("--"):  # absl would take the next flag as the value
            raise InputError(f"{argument} requires a value")
    try:
        _, *positionals = flag_values(["jaxls", *arguments])
    except flags.UnrecognizedFlagError as error:
        raise make_unknown_name_error(
            "flag", f"--{error.flagname}", (f"--{name}" for name in [*flag_values, "flagfile"])
        ) from error
    except flags.Error as error:
        raise InputError(str(error)) from error
    if positionals and not allow_positional:
        raise InputError(f"unexpected argument {positionals[0]!r}; flags are written --name=value")
    values = {name: value for name, value in flag_values.flag_values_dict().items() if value is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}, positionals


def format_flags_help(*settings_types: type) -> str:
    """Returns the help text of `--flagfile` and of the flags that `settings_types` define."""
    presets = ", ".join(sorted(path.name for path in PRESET_DIRECTORY.glob("*.flags")))
    entries = [f"--flagfile: Read flags from a file, or from a preset: {presets}. Later flags override earlier ones."]
    for field in _list_fields(settings_types):
        default = "" if field.default in (None, "", ()) else f" Default: {field.default}."
        entries.append(f"--{field.name}: {field.metadata['help']}{default}")
    return "\n".join(flags.text_wrap(entry, 100, indent=" " * 6, firstline_indent="  ") for entry in entries)


def _list_fields(settings_types: Sequence[type]) -> list[dataclasses.Field[Any]]:
    """Of two fields with the same name, the first is used."""
    fields: dict[str, dataclasses.Field[Any]] = {}
    for field in (field for settings_type in settings_types for field in dataclasses.fields(settings_type)):
        fields.setdefault(field.name, field)
    return list(fields.values())
