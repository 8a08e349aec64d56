"""Builds a smoothing method for a run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxls import files
from jaxls.data.batch_plan import BatchPlan
from jaxls.data.dataset import Dataset
from jaxls.smoothing.method import Method, State
from jaxls.smoothing.methods.teacher import distillation
from jaxls.smoothing.registry import build_method, list_option_files
from jaxls.source_hash import compute_source_fingerprints
from jaxls.user_code import wrap_user_errors


def check_method(spec: str, dataset: Dataset, plan: BatchPlan, *, has_teacher: bool) -> None:
    """Traces the method of `spec` alone, as the step will call it, so that its errors show at once."""
    method = build_method(spec, plan.total_steps)
    with wrap_user_errors(spec):
        state, labels = (
            create_method_state(method, count_classes(dataset), plan),
            dataset.train.labels[: plan.batch_size],
        )
        jax.eval_shape(functools.partial(_trace_method, method, has_teacher), state, labels)


def count_classes(dataset: Dataset) -> np.ndarray:
    """Returns the (K,) number of training examples of each class."""
    return np.bincount(dataset.train.labels, minlength=len(dataset.class_names))


def create_method_state(method: Method, class_counts: np.ndarray, plan: BatchPlan) -> State:
    return method.init(len(class_counts), plan.train_size, plan.period_count, class_counts)


def needs_teacher(spec: str) -> bool:
    return spec.partition(",")[0].strip() == distillation.__name__


def compute_method_fingerprints(spec: str) -> dict[str, str]:
    """Hashes a user's method, and the files that any method's options name, by the words that name each in an error."""
    name = spec.partition(",")[0]
    fingerprints = {
        f"the file {path}": files.compute_checksum(files.resolve_path(path)) for path in list_option_files(spec)
    }
    return fingerprints | (compute_source_fingerprints(name) if ":" in name else {})


def _trace_method(method: Method, has_teacher: bool, state: State, labels: Array) -> State:
    logits = jnp.zeros((len(labels), len(state.classes)))
    extras = {"teacher_logits": logits} if has_teacher else {}
    _, state = method.terms(state, logits, labels, ids=labels, key=jax.random.key(0), step=labels[0], **extras)
    return method.end_epoch(state)
