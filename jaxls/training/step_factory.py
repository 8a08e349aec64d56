"""Builds the train step from values that are arguments of the compiled program, so that changing one is free."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import optax
from flax import nnx

from jaxls.data.sampler import TrainBatch
from jaxls.smoothing.method import Method
from jaxls.smoothing.registry import build_method
from jaxls.smoothing.strengths import find_strength
from jaxls.training.optimizers import OptimizerConfig, create_optimizer
from jaxls.training.state import TrainState
from jaxls.training.step import Supervision, train_step


class Hyperparameters(NamedTuple):
    """The float32 scalars that a comparison tunes."""

    learning_rate: Any
    strength: Any  # `None` if the method has none, or if it is a schedule


@dataclasses.dataclass(frozen=True)
class StepFactory:
    """Holds what is constant in a compiled step.

    Attributes:
        spec: The method, without its strength.
        graph: The structure that the model trains with.
        params: The model's parameters, of which only the types and ranks are used.
        optimizer_config: Its learning rate is replaced.
        ema_decay: The decay of the weight average, or 0.
        use_loops: Whether the program may contain loops.
    """

    spec: str
    graph: nnx.GraphDef[Any]
    params: nnx.State
    optimizer_config: OptimizerConfig
    ema_decay: float
    use_loops: bool

    def create_method(self, hyperparameters: Hyperparameters) -> Method:
        strength, value = find_strength(self.spec), hyperparameters.strength
        overrides = {} if strength is None or value is None else {strength.option: value}
        return build_method(self.spec, self.optimizer_config.total_steps, **overrides)

    def create_optimizer(self, hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        config = dataclasses.replace(self.optimizer_config, learning_rate=hyperparameters.learning_rate)
        return create_optimizer(config, self.params)

    def create_step(
        self, hyperparameters: Hyperparameters, supervision: Supervision
    ) -> Callable[[TrainState, TrainBatch], TrainState]:
        return functools.partial(
            train_step,
            graph=self.graph,
            method=self.create_method(hyperparameters),
            optimizer=self.create_optimizer(hyperparameters),
            supervision=supervision,
            ema_decay=self.ema_decay,
            use_loops=self.use_loops,
        )
