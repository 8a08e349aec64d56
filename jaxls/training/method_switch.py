"""One compiled step for several methods. A conditional selects the method, so the network compiles only once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxls.data.loader import DataChunk
from jaxls.smoothing.method import Method, State, Terms
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.state import TrainState
from jaxls.training.step_factory import Hyperparameters, StepFactory


def share_programs(members: Sequence[CompiledSteps]) -> list[CompiledSteps]:
    """Returns replacements for `members`, which must differ only in their method, that run the same step programs."""
    first = members[0]
    factory = _SwitchFactory(**vars(first.factory), members=[member.factory for member in members])
    strengths = tuple(member.hyperparameters.strength for member in members)
    hyperparameters = first.hyperparameters._replace(strength=strengths)
    shared = CompiledSteps(first.network, first.sampler, factory, hyperparameters, first.supervision)
    placeholders = first.parallel.replicate([member.create_method_state().learned for member in members])
    return [_SwitchedSteps(member, index, shared, placeholders) for index, member in enumerate(members)]


class _SwitchedSteps(CompiledSteps):
    """Runs the method of `member` as branch `index` of `shared`.

    A shared step takes the state of every method. `placeholders`, one list for all members, has those not in use.
    """

    def __init__(self, member: CompiledSteps, index: int, shared: CompiledSteps, placeholders: list[Any]) -> None:
        super().__init__(member.network, member.sampler, member.factory, member.hyperparameters, member.supervision)
        self._index, self._shared, self._placeholders = index, shared, placeholders

    def run_steps(self, state: TrainState, chunk: DataChunk, step_count: int, scale: float) -> TrainState:
        state = self._get_shared_steps().run_steps(self._add_placeholders(state), chunk, step_count, scale)
        by_method = state.method_state.learned.by_method
        # The other methods' placeholders were donated with the state.
        self._placeholders[:] = _replace_item(by_method, self._index, self._placeholders[self._index])
        return _replace_learned(state, by_method[self._index])

    def compile_steps_async(self, state: TrainState, chunk: DataChunk, scale: float) -> Any:
        return self._get_shared_steps().compile_steps_async(self._add_placeholders(state), chunk, scale)

    def _get_shared_steps(self) -> CompiledSteps:
        strengths = _replace_item(self._shared.hyperparameters.strength, self._index, self.hyperparameters.strength)
        return self._shared.with_hyperparameters(self.hyperparameters._replace(strength=strengths))

    def _add_placeholders(self, state: TrainState) -> TrainState:
        by_method = _replace_item(self._placeholders, self._index, state.method_state.learned)
        return _replace_learned(state, _SwitchState(np.int32(self._index), by_method))


class _SwitchState(NamedTuple):
    """The `State.learned` of a shared step, which updates only `by_method[method_index]`."""

    method_index: Any
    by_method: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _SwitchFactory(StepFactory):
    """Takes a tuple as `Hyperparameters.strength`, with one entry for each of `members`."""

    members: Sequence[StepFactory]

    def create_method(self, hyperparameters: Hyperparameters) -> Method:
        """Only `terms` switches, since a step calls nothing else."""
        methods = [
            member.create_method(hyperparameters._replace(strength=strength))
            for member, strength in zip(self.members, hyperparameters.strength, strict=True)
        ]
        return methods[0]._replace(terms=functools.partial(_compute_selected_terms, methods))


def _compute_selected_terms(
    methods: Sequence[Method], state: State, logits: Array, labels: Array, **arguments: Any
) -> tuple[Terms, State]:
    method_index, by_method = state.learned

    def compute_terms(index: int) -> tuple[Terms, tuple[Any, ...]]:
        terms, new_state = methods[index].terms(state._replace(learned=by_method[index]), logits, labels, **arguments)
        terms = Terms(*(values.astype(np.float32) for values in terms))  # every branch must return the same dtypes
        return terms, _replace_item(by_method, index, new_state.learned)

    branches = [functools.partial(compute_terms, index) for index in range(len(methods))]
    terms, new_by_method = lax.switch(method_index, branches)
    return terms, state._replace(learned=_SwitchState(method_index, new_by_method))


def _replace_learned(state: TrainState, learned: Any) -> TrainState:
    return state._replace(method_state=state.method_state._replace(learned=learned))


def _replace_item(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])
