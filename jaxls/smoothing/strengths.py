"""The option that sets each built-in method's strength, and the values among which a comparison tunes it."""

from typing import NamedTuple

from jaxls.smoothing.registry import METHODS, canonicalize_spec
from jaxls.user_code import get_signature


class Strength(NamedTuple):
    option: str  # it must accept a traced value
    values: tuple[float, ...]  # ascending, with the option's default


_FRACTIONS = (0.01, 0.03, 0.1, 0.3, 0.6)
_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 1)

# A method without an entry is tuned on its learning rate alone.
STRENGTHS = {
    "uniform": Strength("epsilon", _FRACTIONS),
    "ols": Strength("alpha", (0.1, 0.25, 0.5, 0.75, 0.9)),
    "prior": Strength("epsilon", _FRACTIONS),
    "disturb_label": Strength("rate", _FRACTIONS),
    "tf_kd": Strength("alpha", _FRACTIONS),
    "ordinal": Strength("temperature", (0.125, 0.25, 0.5, 1, 2, 4)),
    "bootstrap_soft": Strength("beta", (0.4, 0.6, 0.8, 0.95, 0.99)),
    "bootstrap_hard": Strength("beta", (0.4, 0.6, 0.8, 0.95)),
    "symmetric_ce": Strength("alpha", (0.01, 0.1, 1, 6)),
    "generalized_ce": Strength("q", (0.1, 0.3, 0.5, 0.7, 0.9)),
    "elr": Strength("weight", (0.3, 1, 3, 7, 15)),
    "maxsup": Strength("weight", _FRACTIONS),
    "mbls": Strength("weight", _WEIGHTS),
    "focal": Strength("gamma", (0.5, 1, 2, 3, 5)),
    "confidence_penalty": Strength("weight", _WEIGHTS),
    "label_relaxation": Strength("alpha", _FRACTIONS),
    "acls": Strength("alpha", _WEIGHTS),
    "ps_kd": Strength("alpha", (0.2, 0.5, 0.8, 0.95)),
    "self_adaptive": Strength("momentum", (0.3, 0.7, 0.9, 0.97)),
    "zipf": Strength("weight", _WEIGHTS),
    "label_aware": Strength("epsilon_head", (0.1, 0.2, 0.4, 0.6, 0.8)),
    "logit_adjustment": Strength("tau", (0.25, 0.5, 1, 1.5, 2)),
    "distillation": Strength("alpha", (0.25, 0.5, 0.9, 1)),
}


def find_strength(spec: str) -> Strength | None:
    """Returns the strength option of the method that `spec` names, if it has one."""
    return STRENGTHS.get(spec.partition(",")[0].strip())


def split_strength(spec: str) -> tuple[str, float | None]:
    """Returns the canonical `spec` without its strength, and that strength. It is `None` unless it is a constant."""
    name, *options = canonicalize_spec(spec).split(",")
    if (strength := find_strength(name)) is None:
        return spec, None
    values = dict(option.split("=", 1) for option in options)
    value = values.pop(strength.option, get_signature(METHODS[name]).parameters[strength.option].default)
    try:
        return ",".join([name, *map("=".join, values.items())]), float(value)
    except ValueError:  # a schedule
        return spec, None


def set_strength(spec: str, value: float) -> str:
    """Returns the canonical form of `spec` with the strength `value`."""
    return canonicalize_spec(f"{spec},{STRENGTHS[spec.partition(',')[0]].option}={value}")
