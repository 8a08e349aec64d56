"""The flags of a comparison, and the candidates that its `--methods` and `--learning_rate` describe."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from jaxls.errors import InputError
from jaxls.settings import check_settings, define_setting
from jaxls.smoothing.registry import canonicalize_spec
from jaxls.smoothing.strengths import find_strength, set_strength

MAX_RUNS = 10_000
METRIC_CHOICES = ("error", "balanced_error", "nll_scaled")


@dataclasses.dataclass(frozen=True)
class ComparisonConfig:
    """The flags that `jaxls.compare` takes in addition to those of `Config`."""

    methods: tuple[str, ...] = define_setting(
        ("hard", "uniform", "ols"),
        "A method, as --smoothing takes it; repeat the flag for each. The first is the baseline. An option may list "
        "values, as in uniform,epsilon=0.05,0.1, and validation data then chooses among them.",
    )
    seeds: int = define_setting(5, "Train each method with this many seeds, from --seed on.", min_value=1)
    tune: bool | None = define_setting(
        None, "Choose each method's learning rate and strength on validation data. Default: on for a new comparison."
    )
    learning_rate: str | None = define_setting(
        None,
        "The peak learning rate from which tuning starts, or a comma-separated grid. "
        "Default: sgd 0.1, adamw 0.003, muon 0.12.",
    )
    folds: int | None = define_setting(
        None,
        "Without a test split, test every example once, in this many folds; 1 holds out a fifth. "
        "Default: 5 when tuning on up to 20,000 vectors or with --freeze_backbone, and otherwise 1.",
        min_value=1,
        max_value=20,
    )
    metric: str = define_setting("error", "What tuning and the recommendation rest on.", choices=METRIC_CHOICES)
    equivalence_margin: float = define_setting(
        0.01, "A difference that is surely smaller than this counts as equivalent; 0.01 is one point.", max_value=1
    )
    best: bool = define_setting(True, "Finally train the recommended method on all the data, in best/.")

    def __post_init__(self) -> None:
        check_settings(self)
        if self.tune is False and len(self.list_rates()) > 1:
            raise InputError(f"--learning_rate={self.learning_rate} is a grid, so it cannot be used with --notune")

    def list_rates(self) -> list[float]:
        """Returns the distinct values of `--learning_rate`, ascending."""
        try:
            rates = sorted({float(part) for part in (self.learning_rate or "").split(",") if part.strip()})
        except ValueError:
            rates = [math.nan]
        if not all(0 <= rate < math.inf for rate in rates) or (len(rates) > 1 and not rates[0]):
            raise InputError(f"--learning_rate must be comma-separated positive numbers, not {self.learning_rate!r}")
        return rates


class Entry(NamedTuple):
    """One value of `--methods`.

    Attributes:
        text: The value.
        specs: A canonical spec for each combination of the option values that it lists.
        tunes_strength: Whether the method's strength is left to tuning.
    """

    text: str
    specs: tuple[str, ...]
    tunes_strength: bool

    def list_strengths(self, spec: str) -> list[str]:
        """Returns `spec` with each value of the strength that tuning may choose, weakest option value first."""
        strength = find_strength(spec)
        return [set_strength(spec, value) for value in strength.values] if strength and self.tunes_strength else [spec]


def parse_entries(config: ComparisonConfig, *, tune: bool) -> list[Entry]:
    """Returns the distinct entries of `--methods`."""
    entries: dict[tuple[tuple[str, ...], bool], Entry] = {}
    for text in map(str.strip, config.methods):
        specs, strength = tuple(expand_candidates(text)), find_strength(text)
        option_names = {part.partition("=")[0].strip() for part in text.split(",")[1:]}
        tunes_strength = tune and strength is not None and strength.option not in option_names
        entries.setdefault((specs, tunes_strength), Entry(text, specs, tunes_strength))
    if (run_count := config.seeds * sum(len(specs) for specs, _ in entries)) > MAX_RUNS:
        raise InputError(f"--methods with --seeds={config.seeds} gives {run_count:,} runs; the limit is {MAX_RUNS:,}")
    return list(entries.values())


def expand_candidates(entry: str) -> list[str]:
    """Returns a canonical spec for each combination of option values in `entry`, a value of `--methods`."""
    name, *parts = (part.strip() for part in entry.strip().rstrip(",").split(","))
    options: list[list[str]] = []  # for each option, its "name=value" alternatives
    for part in parts:
        if "=" in part:
            options.append([part])
        elif options:
            options[-1].append(f"{options[-1][0].partition('=')[0]}={part}")
        else:
            raise InputError(f"expected option=value after {name!r}, not {part!r}; give each method its own --methods")
    if math.prod(map(len, options)) > MAX_RUNS:
        raise InputError(f"--methods={name},... lists over {MAX_RUNS:,} combinations")
    specs = (canonicalize_spec(",".join((name, *combination))) for combination in itertools.product(*options))
    return list(dict.fromkeys(specs))
