"""A complete run as a function from inputs to probabilities."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxls.data.dataset import Split
from jaxls.data.sources.arrays import convert_to_vectors
from jaxls.data.tabular.schema import TableSchema
from jaxls.data.tensors import convert_to_array
from jaxls.errors import InputError
from jaxls.evaluation.evaluator import Evaluator
from jaxls.evaluation.per_example import compute_log_probabilities
from jaxls.inference.image_inputs import ImageConverter
from jaxls.inference.input_files import open_inputs
from jaxls.inference.stored_model import load_stored_model
from jaxls.models.variables import ModelVariables

_MAX_SINGLE_IMAGES = 4  # up to this many take less time one by one than in a padded batch


class Predictor:
    """Call it with N inputs, for (N, K) calibrated probabilities in the order of `class_names`.

    Attributes:
        class_names: The K classes.
        temperature: What the logits are divided by.
        result: The content of result.json.
        description: The content of run.json.
        workdir: The directory of the run.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        stored = load_stored_model(path)
        self.class_names, self.temperature = stored.description.class_names, stored.temperature
        self.result, self.description, self.workdir = stored.result, stored.description, stored.workdir.path
        # In bfloat16, other kernels would round visibly differently from those that scored the test split.
        allows_single = len(self.description.stored_shape) > 1 and stored.policy.dtype == np.float32
        self._max_single_count = _MAX_SINGLE_IMAGES if allows_single else 0
        self._get_batch_evaluator = functools.cache(lambda: stored.create_evaluator(jax.local_devices()))
        self._get_single_evaluator = functools.cache(lambda: stored.create_single_evaluator(jax.local_devices()[0]))

    def __call__(self, images: Any) -> np.ndarray:
        """Returns (N, K) probabilities.

        Args:
            images: The kind of input that the run was trained on. Images are a list of files, Pillow images or
                (H, W, C) arrays, or one array as an .npz may hold. Vectors are an (N, D) array. A table is a DataFrame,
                an Arrow table or a dict of columns. One path may be anything that `jaxls.predict` takes.
        """
        return np.exp(compute_log_probabilities(self.compute_logits(images), self.temperature))

    def compute_logits(self, inputs: Any) -> np.ndarray:
        """Returns the (N, K) logits of `inputs`, which are as in `__call__`, before the temperature is applied."""
        return self._evaluate(Evaluator.compute_logits, inputs)

    def compute_features(self, inputs: Any) -> np.ndarray:
        """Returns the (N, D) input of the model's last layer, for `inputs` as in `__call__`."""
        return self._evaluate(Evaluator.compute_features, inputs)

    def encode_table(self, table: Any) -> np.ndarray:
        """Returns the (N, D) float32 vectors of a `table`, as an exported model takes them. NaN is a missing number."""
        if self.description.table_encoding is None:
            raise InputError(f"the run in {self.workdir} was not trained on a table")
        with self._open_inputs(table) as opened_table:
            (store,) = self._convert_inputs(opened_table)
        return store[np.arange(store.shape[0])]

    @contextlib.contextmanager
    def _open_inputs(self, inputs: Any) -> Iterator[Any]:
        if isinstance(inputs, str | os.PathLike):
            with open_inputs(Path(inputs).expanduser(), self.description) as named_inputs:
                yield named_inputs.inputs
        else:
            yield inputs

    def _evaluate(self, compute: Callable[[Evaluator, ModelVariables, Split], np.ndarray], inputs: Any) -> np.ndarray:
        def compute_chunk(index: int, chunk: Any) -> np.ndarray:
            is_small = index == 0 and chunk.shape[0] <= self._max_single_count
            evaluator, variables = self._get_single_evaluator() if is_small else self._get_batch_evaluator()
            return compute(evaluator, variables, Split.from_arrays(chunk, np.zeros(chunk.shape[0])))

        with self._open_inputs(inputs) as opened_inputs:
            outputs = list(itertools.starmap(compute_chunk, enumerate(self._convert_inputs(opened_inputs))))
        if outputs:
            return np.concatenate(outputs)
        return compute_chunk(0, np.zeros((1, *self.description.stored_shape), np.uint8))[:0]

    def _convert_inputs(self, inputs: Any) -> Iterable[Any]:
        """Returns `inputs` as stores of examples."""
        shape = self.description.stored_shape
        if hasattr(inputs, "detach"):  # a PyTorch tensor
            inputs = convert_to_array(inputs, "inputs")
        elif isinstance(inputs, list):
            inputs = [convert_to_array(each, "inputs") if hasattr(each, "detach") else each for each in inputs]
        if len(shape) > 1:
            return ImageConverter(self.description).iterate_chunks(inputs)
        if self.description.table_encoding is not None:
            from jaxls.data.tabular.new_rows import convert_rows, encode_rows  # pyarrow is slow to import

            schema = TableSchema.from_json(self.description.table_encoding)
            return [encode_rows(convert_rows(inputs, schema), schema)]
        vectors = convert_to_vectors(inputs, "inputs")
        if vectors.shape[1] != shape[0]:
            raise InputError(f"the inputs have {vectors.shape[1]} features, but the run was trained on {shape[0]}")
        return [vectors]
