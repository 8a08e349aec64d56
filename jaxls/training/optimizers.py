"""Optimizers and their schedules. Every schedule is a function of the fraction of the run that is done."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxls.models.layers import Offset
from jaxls.settings import parse_fractions
from jaxls.training.muon import scale_by_muon

# (fraction of the run, milestones) -> factor of the learning rate
SCHEDULES: dict[str, Callable[[Array, tuple[float, ...]], Any]] = {
    "cosine": lambda fraction, milestones: (1 + jnp.cos(jnp.pi * fraction)) / 2,
    "linear": lambda fraction, milestones: 1 - fraction,
    "steps": lambda fraction, milestones: 0.1 ** sum(fraction >= milestone - 1e-7 for milestone in milestones),
}

_MUON_RATE = 0.12
# Rates of the Muon recipe's SGD for each example in the batch. The head's is the published 0.67, for logits
# that are divided by a width of 256; here that factor is in the head's initial weights instead.
_OFFSET_RATE = 0.053
_HEAD_RATE = 0.67 / 256**2


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The flags of the same names, and what the run adds to them."""

    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    total_steps: int
    batch_size: int
    schedule: str = "linear"
    milestones: str = "1"
    warmup: float = 0
    head_rate: float = 1
    nesterov: bool = True
    batched: bool = False  # whether Muon batches its matmuls

    def create_schedule(self, peak_rate: float) -> optax.Schedule:
        milestones = parse_fractions("milestones", self.milestones)

        def compute_rate(count: Any) -> Array:
            step = jnp.asarray(count, jnp.float32)
            warmup_factor = jnp.minimum((step + 1) / max(self.warmup * self.total_steps, 1), 1)
            return (
                peak_rate
                * warmup_factor
                * SCHEDULES[self.schedule](jnp.minimum(step / self.total_steps, 1), milestones)
            )

        return compute_rate


class Optimizer(NamedTuple):
    build: Callable[[OptimizerConfig, nnx.State], optax.GradientTransformation]
    defaults: dict[str, float]  # of the flags


def create_optimizer(config: OptimizerConfig, params: nnx.State) -> optax.GradientTransformation:
    """Only the types and ranks of `params` are used. The positions in each chain are stored in checkpoints."""

    def scale_head(updates: Any, _: Any) -> Any:
        return updates | {"head": optax.tree.scale(config.head_rate, updates["head"])}

    optimizer = OPTIMIZERS[config.optimizer].build(config, params)
    return optimizer if config.head_rate == 1 else optax.chain(optimizer, optax.stateless(scale_head))


def _create_sgd(config: OptimizerConfig, params: nnx.State) -> optax.GradientTransformation:
    return optax.chain(
        optax.add_decayed_weights(config.weight_decay),
        optax.sgd(config.create_schedule(config.learning_rate), config.momentum, nesterov=config.nesterov),
    )


def _create_adamw(config: OptimizerConfig, params: nnx.State) -> optax.GradientTransformation:
    is_matrix = jax.tree.map(lambda value: value.ndim > 1, nnx.to_pure_dict(params))
    return optax.adamw(
        config.create_schedule(config.learning_rate), config.momentum, weight_decay=config.weight_decay, mask=is_matrix
    )


def _create_muon(config: OptimizerConfig, params: nnx.State) -> optax.GradientTransformation:
    """Muon for convolution kernels and Nesterov SGD for the rest, as in Jordan's airbench94_muon."""

    def create_nesterov(rate_per_example: float) -> optax.GradientTransformation:
        peak = rate_per_example * config.batch_size * config.learning_rate / _MUON_RATE
        return optax.chain(
            optax.add_decayed_weights(config.weight_decay / rate_per_example),
            optax.sgd(config.create_schedule(peak), momentum=0.85, nesterov=True),
        )

    def get_partition_label(param: nnx.Variable) -> str:
        return "offset" if isinstance(param, Offset) else "kernel" if param.ndim == 4 else "other"

    kernel_transform = optax.chain(
        scale_by_muon(config.momentum, batched=config.batched),
        optax.scale_by_learning_rate(config.create_schedule(config.learning_rate)),
        optax.stateless_with_tree_map(_renormalize_kernel),
    )
    transforms = {
        "kernel": kernel_transform,
        "offset": create_nesterov(_OFFSET_RATE),
        "other": create_nesterov(_HEAD_RATE),
    }
    return optax.partition(transforms, nnx.to_pure_dict(params, get_partition_label))  # type: ignore[arg-type]


def _renormalize_kernel(update: Array, kernel: Array) -> Array:
    """Makes the update start from the kernel rescaled to norm √filters, unless it is zero. Batch norm undoes that."""
    return update + kernel * (jnp.sqrt(kernel.shape[-1] / jnp.maximum(jnp.sum(kernel**2), 1e-20)) - 1)


OPTIMIZERS = {
    "sgd": Optimizer(_create_sgd, {"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 5e-4}),
    "adamw": Optimizer(_create_adamw, {"learning_rate": 3e-3, "momentum": 0.9, "weight_decay": 0.05}),
    "muon": Optimizer(_create_muon, {"learning_rate": _MUON_RATE, "momentum": 0.6, "weight_decay": 1e-6}),
}
