"""Chooses each method's learning rate and strength on validation data, separately in each fold."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxls.comparison.flags import Entry
from jaxls.comparison.results import Candidate, Score, Tuning
from jaxls.evaluation.calibration import TEMPERATURE_BOUNDS

_MIN_TEMPERATURE = 2 * TEMPERATURE_BOUNDS[0]  # with room for the final model's to differ
_STEPS_PER_DECADE = 2
_MAX_RATE_STEPS = 7  # from the starting rate, in each direction

# Takes (candidate, fold) pairs, and returns their validation scores.
type Validate = Callable[[list[tuple[Candidate, int]]], Sequence[Score | None]]


class RateGrid(NamedTuple):
    initial: Sequence[float]
    available: Sequence[float]  # ascending; widening takes the next of these

    @classmethod
    def from_start(cls, rate: float, *, snap: bool) -> RateGrid:
        """Returns three rates around `rate`. With `snap`, every start leads to the same half powers of ten."""
        steps = range(-_MAX_RATE_STEPS, _MAX_RATE_STEPS + 1)
        rates = [rate * 10 ** (step / _STEPS_PER_DECADE) for step in steps]
        rates = [snap_rate(each) if snap else each if each == rate else _round_rate(each) for each in rates]
        return cls(rates[_MAX_RATE_STEPS - 1 : _MAX_RATE_STEPS + 2], rates)


def snap_rate(rate: float) -> float:
    """Returns the nearest half power of ten."""
    return _round_rate(10 ** (round(_STEPS_PER_DECADE * math.log10(rate)) / _STEPS_PER_DECADE))


def _round_rate(rate: float) -> float:
    return float(f"{rate:.2g}")


def tune_entries(
    entries: Sequence[Entry], grid: RateGrid, fold_count: int, metric: str, validate: Validate
) -> dict[str, Tuning]:
    """Returns the tuning of each entry, by its text. Each round asks `validate` for all that any fold needs next."""
    searches = _search_folds(entries, grid, range(fold_count), metric, validate)
    # The choices are final before any fold sees another's, which has trained on its test examples.
    choices = {entry: [search.select(entry) for search in searches.values()] for entry in entries}
    finalists = dict.fromkeys(
        Candidate(spec, each)
        for candidates in choices.values()
        for spec, rate in candidates
        for each in _get_neighborhood(grid.available, rate)  # for the report's curves
    )
    if requests := [(c, fold) for c in finalists for fold, search in searches.items() if c not in search.scores]:
        _add_scores(searches, requests, validate)
    fold_scores = [search.scores for search in searches.values()]

    def create_tuning(entry: Entry) -> Tuning:
        common = [each for each in list_candidates(entry, grid) if all(each in scores for scores in fold_scores)]
        scores = {each: Score.average([scores[each] for scores in fold_scores]) for each in common}
        selected = _select_candidate(choices[entry], scores, metric)
        is_at_edge = len(grid.available) > 1 and selected.learning_rate in (grid.available[0], grid.available[-1])
        return Tuning(selected, choices[entry], scores, is_at_edge)

    return {entry.text: create_tuning(entry) for entry in entries}


def select_fold_candidates(
    entries: Sequence[Entry], grid: RateGrid, folds: Iterable[int], metric: str, validate: Validate
) -> dict[int, dict[str, Candidate]]:
    """Returns the choices that `tune_entries` makes in `folds`, by fold and entry, and scores nothing else."""
    searches = _search_folds(entries, grid, folds, metric, validate)
    return {fold: {entry.text: search.select(entry) for entry in entries} for fold, search in searches.items()}


def _search_folds(
    entries: Sequence[Entry], grid: RateGrid, folds: Iterable[int], metric: str, validate: Validate
) -> dict[int, _FoldSearch]:
    searches = {fold: _FoldSearch(entries, grid, metric) for fold in folds}
    while requests := [(each, fold) for fold, search in searches.items() for each in search.list_pending()]:
        _add_scores(searches, requests, validate)
    return searches


def _add_scores(searches: Mapping[int, _FoldSearch], requests: list[tuple[Candidate, int]], validate: Validate) -> None:
    for (candidate, fold), score in zip(requests, validate(requests), strict=True):
        searches[fold].scores[candidate] = score


class _FoldSearch:
    """Tries every method on one grid of rates, and then moves to the best neighboring strength or rate."""

    def __init__(self, entries: Sequence[Entry], grid: RateGrid, metric: str) -> None:
        self._entries, self._grid, self._metric = entries, grid, metric
        self._rates = set(grid.initial)
        self.scores: dict[Candidate, Score | None] = {}
        # An entry sees only the candidates that it has asked for, so that other entries do not change its search.
        self._tried: dict[Entry, set[Candidate]] = {entry: set() for entry in entries}

    def select(self, entry: Entry) -> Candidate:
        return _select_candidate(sorted(self._tried[entry]), self.scores, self._metric)

    def list_pending(self) -> list[Candidate]:
        """Returns the candidates to score next, or none when the search has ended."""
        while self._request(self._iterate_grid) or self._widen_grid() or self._request(self._iterate_neighbors):
            if pending := set().union(*self._tried.values()) - self.scores.keys():
                return sorted(pending)
        return []

    def _request(self, iterate_candidates: Callable[[Entry], Iterator[Candidate]]) -> bool:
        new = {entry: set(iterate_candidates(entry)) - tried for entry, tried in self._tried.items()}
        for entry, candidates in new.items():
            self._tried[entry] |= candidates
        return any(new.values())

    def _iterate_grid(self, entry: Entry) -> Iterator[Candidate]:
        return (Candidate(spec, rate) for spec in entry.specs for rate in self._rates)

    def _widen_grid(self) -> bool:
        best_rates = [self.select(entry).learning_rate for entry in self._entries]
        new_rates = {
            each for rate in best_rates for each in _get_neighborhood(self._grid.available, rate)
        } - self._rates
        self._rates |= new_rates
        return bool(new_rates)

    def _iterate_neighbors(self, entry: Entry) -> Iterator[Candidate]:
        spec, rate = self.select(entry)
        yield from (Candidate(each, rate) for each in _get_neighborhood(entry.list_strengths(spec), spec))
        yield from (Candidate(spec, each) for each in _get_neighborhood(self._grid.available, rate))


def _get_neighborhood[Item](items: Sequence[Item], item: Item) -> Sequence[Item]:
    index = items.index(item)
    return items[max(index - 1, 0) : index + 2]


def list_candidates(entry: Entry, grid: RateGrid) -> list[Candidate]:
    """Returns every candidate that tuning may try for `entry`."""
    specs = dict.fromkeys(each for spec in entry.specs for each in entry.list_strengths(spec))
    return [Candidate(spec, rate) for spec in specs for rate in grid.available]


def _select_candidate(
    candidates: Sequence[Candidate], scores: Mapping[Candidate, Score | None], metric: str
) -> Candidate:
    def rank_candidate(candidate: Candidate) -> tuple[float, ...]:
        if (score := scores[candidate]) is None:
            return (math.inf, candidate.learning_rate)
        # A rate so low that no temperature can calibrate the model may still rank the classes well.
        is_uncalibrated = score.temperature < _MIN_TEMPERATURE
        # Rounded, so that equal error counts tie whatever the order of summation.
        return (is_uncalibrated, round(getattr(score, metric), 10), score.nll_scaled)

    return min(candidates, key=rank_candidate)
