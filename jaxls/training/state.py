"""Everything that a run needs in order to continue, as one pytree."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxls.data.pruning import PruningState, create_pruning_state
from jaxls.models.variables import ModelVariables
from jaxls.smoothing.method import State


class MetricSums(NamedTuple):
    """Sums over this epoch's steps, kept on the device so that no step waits for the host."""

    loss: Any = np.float32(0)  # the method's
    nll: Any = np.float32(0)  # unsmoothed
    accuracy: Any = np.float32(0)


class TrainState(NamedTuple):
    """Each field needs an entry in `schema.STATE_KEYS`."""

    step: Any
    seed: Any  # data, not a constant of the program, so that another seed needs no other program
    variables: ModelVariables
    opt_state: optax.OptState
    method_state: State
    margins: Any  # (N, 2): for each example, the sum of its label's margins and their total weight
    metric_sums: MetricSums = MetricSums()
    finite_step_count: Any = np.int32(0)  # before the first loss that was not finite
    averages: Any = None  # with `--ema_decay`: the moving average of `get_averaged_fields(variables)`
    pruning: PruningState | None = None  # with `--keep_fractions`; only the host reads and writes it

    @property
    def eval_variables(self) -> ModelVariables:
        """The variables that predict: the averaged ones, if there are any."""
        return self.variables if self.averages is None else self.variables._replace(**self.averages)


def get_averaged_fields(variables: ModelVariables) -> dict[str, Any]:
    return {"params": variables.params, "batch_stats": variables.batch_stats}


def create_train_state(
    seed: int,
    variables: ModelVariables,
    opt_state: optax.OptState,
    method_state: State,
    train_size: int,
    *,
    has_averages: bool = False,
    is_pruned: bool = False,
) -> TrainState:
    margins = np.zeros((train_size, 2), np.float32)
    averages = jax.tree.map(np.array, get_averaged_fields(variables)) if has_averages else None
    state = TrainState(np.int32(0), np.uint32(seed), variables, opt_state, method_state, margins, averages=averages)
    return state._replace(pruning=create_pruning_state(train_size)) if is_pruned else state
