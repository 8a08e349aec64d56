"""Loads a user's code by `module:function`, and reports its exceptions in one line."""

import annotationlib
import contextlib
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from jaxls.errors import InputError, make_unknown_name_error

_OBJECT_PREFIX = "python-object:"  # no module has this name
_OBJECTS: dict[str, Callable[..., Any]] = {}


def register_object(name: str, function: Callable[..., Any]) -> str:
    """Returns a name under which `find_function` returns `function` in this process."""
    _OBJECTS[_OBJECT_PREFIX + name] = function
    return _OBJECT_PREFIX + name


def find_function(name: str) -> Callable[..., Any]:
    """Imports the module of `name`, which is `module:function`, and returns the function."""
    if name in _OBJECTS:
        return _OBJECTS[name]
    if name.startswith(_OBJECT_PREFIX):
        raise InputError(f"{name} was an object in another process; repeat its call of jaxls.train to reopen the run")
    module_name, _, attribute = name.partition(":")
    with wrap_user_errors(name):
        module = importlib.import_module(module_name.removesuffix(".py"))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if attribute not in functions:
        raise make_unknown_name_error(f"function in {module_name}", attribute, functions)
    return functions[attribute]


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature of `function`, whose annotations may use names imported only for type checkers."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


@contextlib.contextmanager
def wrap_user_errors(spec: str) -> Iterator[None]:
    """Converts any exception into a one-line `InputError` that names `spec` and the line in the user's module."""
    name = spec.partition(",")[0]
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:
        module_name = name.partition(":")[0].removesuffix(".py")
        frames = traceback.walk_tb(error.__traceback__)
        locations = [
            f", line {line_number}" for frame, line_number in frames if frame.f_globals.get("__name__") == module_name
        ]
        summary = str(error).partition("\n")[0]
        raise InputError(f"{name}{locations[-1] if locations else ''}: {type(error).__name__}: {summary}") from error
