"""Builds the compiled steps of each method once, and decides which methods share their programs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxls.smoothing.memory import count_bytes
from jaxls.smoothing.strengths import split_strength
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.method_switch import share_programs
from jaxls.training.methods import needs_teacher
from jaxls.training.step_factory import Hyperparameters

# XLA may copy the state of every method that shares a step, in each step. This admits `ols` with 1,000 classes.
_MAX_SHARED_STATE_BYTES = 10_000_000


class StepCache:
    def __init__(self, create_steps: Callable[[str, Hyperparameters], CompiledSteps]) -> None:
        """`create_steps` takes a method's spec without its strength."""
        self._create_steps = create_steps
        self._steps_by_spec: dict[str, CompiledSteps] = {}

    def get_steps(self, spec: str, learning_rate: Any) -> CompiledSteps:
        """Returns the steps of the method `spec`, which share their programs with all its strengths and rates."""
        base_spec, strength = split_strength(spec)
        hyperparameters = jax.tree.map(np.float32, Hyperparameters(learning_rate, strength))
        if base_spec not in self._steps_by_spec:
            self._steps_by_spec[base_spec] = self._create_steps(base_spec, hyperparameters)
        return self._steps_by_spec[base_spec].with_hyperparameters(hyperparameters)

    def share_programs(self, specs: Sequence[str]) -> None:
        """Lets the methods of `specs` share their programs, except where that would slow the step."""
        candidates = {split_strength(spec)[0]: self.get_steps(spec, 0) for spec in specs if not needs_teacher(spec)}
        members = [
            steps
            for _, steps in sorted(candidates.items())  # so that the compilation cache ignores the order of `specs`
            if steps.network.dataset.train.input_spec.kind != "vector"  # a head's step is shorter than the copies
            and count_bytes(jax.eval_shape(steps.create_method_state)) <= _MAX_SHARED_STATE_BYTES
        ]
        if len(members) > 1:
            self._steps_by_spec |= {steps.factory.spec: steps for steps in share_programs(members)}
