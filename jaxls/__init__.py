"""Label smoothing for JAX: exact methods for any training loop, and a trainer built on them."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxls.api import compare_methods, train
    from jaxls.errors import InputError
    from jaxls.inference.predictor import Predictor
    from jaxls.kernels.conv_general import conv_general_dilated
    from jaxls.smoothing.batch import Batch, Task
    from jaxls.smoothing.binary_loss import binary_cross_entropy
    from jaxls.smoothing.linear_loss import linear_cross_entropy
    from jaxls.smoothing.loss import cross_entropy, smooth_labels
    from jaxls.smoothing.method import Method, State, method
    from jaxls.smoothing.methods.by_class import ols, prior
    from jaxls.smoothing.methods.confidence import acls, confidence_penalty, focal, label_relaxation, maxsup, mbls
    from jaxls.smoothing.methods.fixed import disturb_label, hard, ordinal, tf_kd, uniform
    from jaxls.smoothing.methods.long_tail import label_aware, logit_adjustment
    from jaxls.smoothing.methods.robust import bootstrap_hard, bootstrap_soft, generalized_ce, symmetric_ce
    from jaxls.smoothing.methods.self_distillation import elr, ps_kd, self_adaptive, zipf
    from jaxls.smoothing.methods.teacher import distillation

__all__ = [
    "Batch",
    "InputError",
    "Method",
    "State",
    "Task",
    "acls",
    "binary_cross_entropy",
    "bootstrap_hard",
    "bootstrap_soft",
    "compare_methods",
    "confidence_penalty",
    "conv_general_dilated",
    "cross_entropy",
    "distillation",
    "disturb_label",
    "elr",
    "focal",
    "generalized_ce",
    "hard",
    "label_aware",
    "label_relaxation",
    "linear_cross_entropy",
    "load_run",
    "logit_adjustment",
    "maxsup",
    "mbls",
    "method",
    "ols",
    "ordinal",
    "prior",
    "ps_kd",
    "self_adaptive",
    "smooth_labels",
    "symmetric_ce",
    "tf_kd",
    "train",
    "uniform",
    "zipf",
]

# Every other name is that of a method in the registry.
_MODULES = {
    "InputError": "errors",
    "compare_methods": "api",
    "train": "api",
    "conv_general_dilated": "kernels.conv_general",
    "Batch": "smoothing.batch",
    "Task": "smoothing.batch",
    "Method": "smoothing.method",
    "State": "smoothing.method",
    "method": "smoothing.method",
    "cross_entropy": "smoothing.loss",
    "binary_cross_entropy": "smoothing.binary_loss",
    "linear_cross_entropy": "smoothing.linear_loss",
    "smooth_labels": "smoothing.loss",
}


def __getattr__(name: str) -> Any:
    """Imports JAX on first use, so that `python -m jaxls.main` can handle Ctrl-C from its start."""
    if name in _MODULES:
        globals()[name] = getattr(importlib.import_module(f"jaxls.{_MODULES[name]}"), name)
    elif not name.startswith("_") and not importlib.util.find_spec(f"jaxls.{name}"):  # `from` asks for submodules too
        globals().update(importlib.import_module("jaxls.smoothing.registry").METHODS)
    if name not in globals():
        raise AttributeError(f"module 'jaxls' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_run(workdir: str | os.PathLike[str]) -> "Predictor":  # noqa: UP037 (or inspect.signature fails)
    """A complete run as a function from images to probabilities, with the run's own preprocessing and temperature."""
    from jaxls.inference.predictor import Predictor  # here, so that the library alone needs no Flax

    return Predictor(workdir)
