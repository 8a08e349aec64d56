"""The registry of methods by name, and the parser of the spec `NAME[,option=value...]` that `--smoothing` takes."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxls.errors import InputError, make_unknown_name_error
from jaxls.smoothing.method import Method, method
from jaxls.smoothing.methods.by_class import ols, prior
from jaxls.smoothing.methods.confidence import acls, confidence_penalty, focal, label_relaxation, maxsup, mbls
from jaxls.smoothing.methods.fixed import disturb_label, hard, ordinal, tf_kd, uniform
from jaxls.smoothing.methods.long_tail import label_aware, logit_adjustment
from jaxls.smoothing.methods.robust import bootstrap_hard, bootstrap_soft, generalized_ce, symmetric_ce
from jaxls.smoothing.methods.self_distillation import elr, ps_kd, self_adaptive, zipf
from jaxls.smoothing.methods.teacher import distillation
from jaxls.user_code import find_function, get_signature, wrap_user_errors

_FACTORIES: tuple[Callable[..., Method], ...] = (
    *(hard, uniform, ols, prior, disturb_label, tf_kd),
    *(bootstrap_soft, bootstrap_hard, symmetric_ce, generalized_ce),
    *(maxsup, mbls, focal, confidence_penalty, label_relaxation, acls),
    *(ps_kd, self_adaptive, zipf, elr),
    *(label_aware, logit_adjustment, distillation, ordinal),
)
METHODS = {factory.__name__: factory for factory in _FACTORIES}

_LITERALS = {"true": True, "false": False, "none": None}


@dataclasses.dataclass(frozen=True)
class _LinearSchedule:
    """A schedule that is `start` at the first step and `end` at the last."""

    start: float
    end: float
    total_steps: int

    def __call__(self, step: Array) -> Array:
        fraction = jnp.asarray(step, jnp.float32) / max(self.total_steps - 1, 1)
        return self.start + (self.end - self.start) * jnp.minimum(fraction, 1)

    def __repr__(self) -> str:
        return f"{self.start}..{self.end}"


def build_method(spec: str, total_steps: int = 1, **overrides: Any) -> Method:
    """Builds the method that `spec` describes.

    Args:
        spec: A name and options, as in `uniform,epsilon=0.2` or `my_module:factory,weight=0.1..0.2`.
        total_steps: The length of the linear schedules, which are written `A..B`.
        **overrides: Options that replace those of `spec`. They may be traced.

    Returns:
        The factory's method. If a user's factory returns a target function, it is wrapped with `method`.
    """
    name, options = _parse_spec(spec, total_steps)
    options |= overrides
    factory = _find_factory(name)
    with wrap_user_errors(name):
        _check_options(factory, options)
        if any(isinstance(value, _LinearSchedule) for value in options.values()):
            # Factories validate constants but not schedules, so call the factory with each endpoint.
            for endpoint in ("start", "end"):
                factory(**{option: getattr(value, endpoint, value) for option, value in options.items()})
        result = factory(**options)
    if not isinstance(result, Method) and not callable(result):
        raise InputError(f"{name} must return a method or a target function, not {type(result).__name__}")
    return result if isinstance(result, Method) else method(result)


def canonicalize_spec(spec: str) -> str:
    """Returns the canonical form of `spec`, with options sorted and default values omitted."""
    name, options = _parse_spec(spec, 1)
    defaults = {key: parameter.default for key, parameter in get_signature(_find_factory(name)).parameters.items()}
    overrides = (
        f"{key}={value}" for key, value in sorted(options.items()) if key not in defaults or value != defaults[key]
    )
    return ",".join((name, *overrides))


def list_option_files(spec: str) -> list[str]:
    """Returns the values in `spec` that name existing files."""
    values = _parse_spec(spec, 1)[1].values()
    return [value for value in values if isinstance(value, str) and os.path.isfile(os.path.expanduser(value))]


def _parse_spec(spec: str, total_steps: int) -> tuple[str, dict[str, Any]]:
    name, *pairs = (part.strip() for part in spec.split(","))
    options = {}
    for pair in filter(None, pairs):
        option, equals, text = (part.strip() for part in pair.partition("="))
        if not (option and equals and text):
            raise InputError(f"expected option=value after {name!r}, not {pair!r}")
        options[option] = _parse_value(text, total_steps)
    return name, options


def _parse_value(text: str, total_steps: int) -> Any:
    try:
        start, separator, end = text.partition("..")
        return _LinearSchedule(float(start), float(end), total_steps) if separator else _parse_number(text)
    except ValueError:
        return _LITERALS.get(text.lower(), text.strip("'\""))


def _parse_number(text: str) -> float:
    """Returns an `int` for an integral value, so that 6 and 6.0 have the same canonical form."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**31 else number


def _find_factory(name: str) -> Callable[..., Any]:
    if ":" in name:
        return find_function(name)
    if name not in METHODS:
        raise make_unknown_name_error("smoothing method", name, METHODS)
    return METHODS[name]


def _check_options(factory: Callable[..., Any], options: dict[str, Any]) -> None:
    signature = get_signature(factory)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for option in options:
            if option not in signature.parameters:
                raise make_unknown_name_error("option", option, signature.parameters)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise InputError(f"{error}; name a factory, which takes options and returns the target function") from error
