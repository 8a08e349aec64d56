"""One model on one dataset, which is all that the training loop sees."""

import functools
from collections.abc import Callable

import numpy as np

from jaxls.data.dataset import Dataset, Split
from jaxls.data.preprocessing import ImagePreprocessor, Normalization, Preprocessor, VectorPreprocessor
from jaxls.evaluation.evaluator import Evaluator
from jaxls.models.layers import Classifier, ComputeConfig
from jaxls.models.spec import ModelSpec
from jaxls.models.variables import ModelVariables
from jaxls.runtime.compute_policy import ComputePolicy
from jaxls.runtime.data_parallel import DEVICE_AXIS, DataParallel

# The normalization and the whitening stem are computed from this many pixels of training images.
_SAMPLE_PIXELS = 5000 * 32 * 32
_SAMPLE_VECTORS = 20_000


class Network:
    def __init__(
        self,
        build_model: Callable[[int], Classifier],
        dataset: Dataset,
        preprocessor: Preprocessor,
        normalization: Normalization,
        parallel: DataParallel,
        policy: ComputePolicy,
        seed: int,
    ) -> None:
        """`build_model` initializes the model from a seed. It is called now with `seed`, to show errors early."""
        self.dataset, self.preprocessor, self.normalization = dataset, preprocessor, normalization
        self.parallel, self.policy = parallel, policy
        self._build_model = functools.lru_cache(1)(build_model)
        self.template = self._build_model(seed)  # its structure is the same for every seed
        self.evaluator = Evaluator(self.template, preprocessor, parallel, policy)

    def create_variables(self, seed: int) -> ModelVariables:
        return ModelVariables.from_model(self._build_model(seed), self.normalization)


class VectorNetwork(Network):
    """A model on (D,) vectors, which are centered and scaled to the standard deviation `target_std`."""

    def __init__(
        self,
        build_model: Callable[[int], Classifier],
        dataset: Dataset,
        parallel: DataParallel,
        policy: ComputePolicy,
        seed: int,
        target_std: float = 1,
    ) -> None:
        # A table's columns have their own units. The features of an embedding share one scale.
        self._scales_each_feature, self._target_std = dataset.table_encoding is not None, target_std
        normalization = self.fit_normalization(dataset.train)
        super().__init__(build_model, dataset, VectorPreprocessor(), normalization, parallel, policy, seed)

    def fit_normalization(self, split: Split) -> Normalization:
        """Returns the normalization of the examples in `split`. Missing values are ignored."""
        vectors = split.stratified_split(_SAMPLE_VECTORS)[0].read_inputs()
        is_present = ~np.isnan(vectors)
        counts = np.maximum(is_present.sum(0), 1)
        mean = (vectors.sum(0, np.float64, where=is_present) / counts).astype(np.float32)
        variance = np.square(vectors - mean, dtype=np.float64).sum(0, where=is_present) / counts
        variance = variance if self._scales_each_feature else np.full_like(variance, variance.mean())
        return Normalization(mean, (np.sqrt(np.where(variance > 0, variance, 1)) / self._target_std).astype(np.float32))


def create_vector_network(
    spec: ModelSpec, dataset: Dataset, parallel: DataParallel, policy: ComputePolicy, *, norm_group_size: int, seed: int
) -> VectorNetwork:
    sample = np.zeros((2, *dataset.train.input_spec.shape), np.float32)
    compute = ComputeConfig(policy.backend, policy.dtype, norm_group_size, DEVICE_AXIS)
    build_model = functools.partial(spec.build, sample, len(dataset.class_names), compute)
    return VectorNetwork(build_model, dataset, parallel, policy, seed)


def create_image_network(
    spec: ModelSpec,
    dataset: Dataset,
    preprocessor: ImagePreprocessor,
    parallel: DataParallel,
    policy: ComputePolicy,
    *,
    norm_group_size: int,
    seed: int,
) -> Network:
    height, width = preprocessor.size
    sample = dataset.train.stratified_split(max(2, _SAMPLE_PIXELS // (height * width)))[0].read_inputs()[
        :, :height, :width
    ]
    normalization = spec.normalization or _compute_normalization(sample)
    compute = ComputeConfig(policy.backend, policy.dtype, norm_group_size, DEVICE_AXIS)
    build_model = functools.partial(spec.build, normalization.apply(sample), len(dataset.class_names), compute)
    return Network(build_model, dataset, preprocessor, normalization, parallel, policy, seed)


def _compute_normalization(images: np.ndarray) -> Normalization:
    channels = np.moveaxis(images, -1, 0).reshape(images.shape[-1], -1).astype(np.float32, order="C")
    return Normalization(channels.mean(1), np.maximum(channels.std(1), 1))
