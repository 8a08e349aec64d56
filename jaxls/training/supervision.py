"""Computes what the loss takes besides the labels: class weights, and a teacher's logits."""

import jax
import numpy as np

from jaxls.data.dataset import Dataset
from jaxls.data.tabular.schema import list_features
from jaxls.errors import InputError
from jaxls.inference.predictor import Predictor
from jaxls.inference.stored_model import load_stored_model

_CHUNK_SIZE = 1024


def compute_class_weights(kind: str, class_counts: np.ndarray) -> np.ndarray | None:
    """Returns the (K,) weights of `--class_weights=kind` for (K,) `class_counts`, or `None` if they are equal."""
    return None if kind == "none" else (class_counts.mean() / np.maximum(class_counts, 1)).astype(np.float32)


def compute_teacher_logits(path: str, dataset: Dataset) -> np.ndarray:
    """Returns the (N, K) calibrated logits of the run in `path` for the training examples, without augmentation."""
    teacher, train = load_stored_model(path), dataset.train
    if teacher.description.class_names != list(dataset.class_names):
        raise InputError(f"--teacher={path} has other classes than the dataset")
    if list_features(teacher.description.table_encoding) != list_features(dataset.table_encoding):
        raise InputError(f"--teacher={path} was trained on other columns or categories than those of the dataset")
    if tuple(teacher.description.stored_shape) == train.input_spec.shape:
        evaluator, variables = teacher.create_evaluator(jax.local_devices())
        logits = evaluator.compute_logits(variables, train)
    else:
        predictor, starts = Predictor(path), range(0, train.size, _CHUNK_SIZE)
        chunks = (train.read_inputs(slice(start, start + _CHUNK_SIZE)) for start in starts)
        logits = np.concatenate(list(map(predictor.compute_logits, chunks)))
    return (logits / teacher.temperature).astype(np.float32)
