"""Settings as dataclass fields, which define a command's flags, their help texts and their validation."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jaxls.errors import InputError, make_unknown_name_error
from jaxls.smoothing.options import check_range


def define_setting(
    default: Any,
    description: str,
    *,
    choices: Collection[str] = (),
    min_value: float = 0,
    max_value: float = math.inf,
    role: str = "recipe",
) -> Any:
    """Returns a dataclass field that defines a flag.

    Args:
        default: The default value.
        description: The help text.
        choices: The valid values of a string flag. If empty, any value is valid.
        min_value: The minimum of a numeric flag.
        max_value: The maximum of a numeric flag.
        role: "recipe", "metric" or "placement". Only recipe flags identify a run.
    """
    description += f" One of: {', '.join(choices)}." if choices else ""
    metadata = {"help": description, "choices": choices, "range": (min_value, max_value), "role": role}
    return dataclasses.field(default=default, metadata=metadata)


def check_settings(settings: Any) -> None:
    """Raises `InputError` if a field of the dataclass `settings` is outside its choices or its range."""
    for field in dataclasses.fields(settings):
        value, choices = getattr(settings, field.name), field.metadata["choices"]
        if choices and value not in choices:
            raise make_unknown_name_error(f"--{field.name}", value, choices)
        if type(value) in (int, float):
            check_range(f"--{field.name}", value, *field.metadata["range"])


def parse_fractions(name: str, text: str) -> tuple[float, ...]:
    """Returns the numbers in `text`, the value of the flag `name`, such as `--scales=0.5,1`."""
    try:
        numbers = tuple(float(part) for part in text.split(",") if part.strip())
    except ValueError:
        numbers = ()
    if not numbers or not all(0 < number <= 1 for number in numbers):
        raise InputError(f"--{name} must be comma-separated fractions in (0, 1], not {text!r}")
    return numbers


def format_flag_file(values: dict[str, Any]) -> str:
    """Returns the text of a flag file that sets `values`. A tuple repeats its flag, and `None` omits it."""
    pairs = ((name, item) for name, value in values.items() for item in (value if type(value) is tuple else [value]))
    return "".join(f"--{name}={_quote_value(value)}\n" for name, value in pairs if value is not None)


def _quote_value(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    quote = "'" if '"' in text else '"'
    return f"{quote}{text}{quote}" if any(character in text for character in " \t#'\"\\") else text
