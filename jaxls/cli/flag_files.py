"""Reads flag files with comments, quotes and any Unicode encoding. absl's reader takes each line literally."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxls.errors import InputError, make_unknown_name_error

PRESET_DIRECTORY = Path(__file__).parent.parent / "presets"

_MAX_FILE_BYTES = 100_000
_MAX_NESTING_DEPTH = 20
_LINE_END_PATTERN = re.compile(r"\s*(#|//|\\?$)")
_FLAG_PATTERN = re.compile(
    r"""\s*--?(?P<name>[A-Za-z][\w-]*)
    (?: (?:\s*=\s*|\s+) (?!\s|\#|--|\\$)
        (?: "(?P<double>[^"]*)" | '(?P<single>[^']*)' | [“‘](?P<curly>[^”’]*)[”’] | (?P<bare>[^"'“‘=].*?) )
      | \s*(?P<empty>=)
    )?
    (?= \s+--\w | \s+\# | \s+//\s | \s+\\$ | $)""",
    re.VERBOSE,
)


def expand_flag_files(arguments: Sequence[str], parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yields `arguments` with each `--flagfile` replaced by its flags. `parents` is the stack of including files."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = _find_flag_file(value if equals else next(remaining, ""), parents[-1] if parents else None)
        if path.resolve() in map(Path.resolve, parents) or len(parents) >= _MAX_NESTING_DEPTH:
            raise InputError(f"the flag file {path} includes itself, or is nested over {_MAX_NESTING_DEPTH} deep")
        yield from expand_flag_files(list(_read_flags(path)), (*parents, path))


def _find_flag_file(name: str, parent: Path | None) -> Path:
    if not name:
        raise InputError("--flagfile requires a file name")
    directory = parent.parent if parent else Path()
    path, is_base_name = directory / Path(name).expanduser(), os.path.basename(name) == name
    # A user's own ols.flags may include the preset of the same name.
    if is_base_name and (PRESET_DIRECTORY / name).is_file() and (path == parent or not path.exists()):
        return PRESET_DIRECTORY / name
    if path.exists():
        return path
    if not is_base_name:
        raise InputError(f"no such flag file: {path}")
    known_files = (*directory.glob("*.flags"), *PRESET_DIRECTORY.glob("*.flags"))
    raise make_unknown_name_error("flag file", name, sorted({file.name for file in known_files}))


def _read_flags(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"the flag file {path} exceeds the limit of {_MAX_FILE_BYTES:,} bytes")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8") from error
    if not text.strip():
        raise InputError(f"the flag file {path} is empty")
    for line_number, line in enumerate(text.splitlines(), 1):
        remainder = line.strip()
        while not _LINE_END_PATTERN.match(remainder):
            match = _FLAG_PATTERN.match(remainder)
            if match is None:
                raise InputError(f"{path}, line {line_number}: expected --flag=value, not {remainder.strip()[:60]!r}")
            values = [value for value in match.group("double", "single", "curly", "bare") if value is not None]
            name = match["name"]
            yield f"--{name}={''.join(values)}" if values or match["empty"] else f"--{name}"
            remainder = remainder[match.end() :]
