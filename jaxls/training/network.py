"""One model on one dataset, which is all that the training loop sees."""

import functools
from collections.abc import Callable

import numpy as np

from jaxls.data.dataset import Dataset, Split
from jaxls.data.preprocessing import ImagePreprocessor, Normalization, Preprocessor, VectorPreprocessor
from jaxls.data.vector_encoding import VectorEncoding, fit_encoding, fit_scale
from jaxls.evaluation.evaluator import Evaluator
from jaxls.models import mlp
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
    """A model on (D,) vectors. They get `encoding`, or else are centered and scaled to the deviation `target_std`."""

    def __init__(
        self,
        build_model: Callable[[int], Classifier],
        dataset: Dataset,
        parallel: DataParallel,
        policy: ComputePolicy,
        seed: int,
        target_std: float = 1,
        encoding: VectorEncoding | None = None,
    ) -> None:
        self._scales_each_feature = dataset.table_encoding is not None and dataset.rules.table_version == 1
        self._target_std, self._encoding = target_std, encoding
        normalization = self.fit_normalization(dataset.train)
        super().__init__(build_model, dataset, VectorPreprocessor(), normalization, parallel, policy, seed)

    def fit_normalization(self, split: Split) -> Normalization:
        """Returns the normalization of the examples in `split`. Missing values are ignored."""
        vectors = sample_vectors(split)
        if self._encoding is not None:
            return self._encoding.fit_normalization(vectors)
        return fit_scale(vectors, scales_each_feature=self._scales_each_feature, target_std=self._target_std)


def sample_vectors(split: Split) -> np.ndarray:
    """Returns the (N, D) examples of `split` to which an encoding is fitted."""
    return split.stratified_split(_SAMPLE_VECTORS)[0].read_inputs()


def create_vector_network(
    spec: ModelSpec, dataset: Dataset, parallel: DataParallel, policy: ComputePolicy, *, norm_group_size: int, seed: int
) -> VectorNetwork:
    encoding = None
    if dataset.rules.table_version > 1:  # a user's module is written for the data's own number of features
        encoding = fit_encoding(sample_vectors(dataset.train), piecewise=spec.family is mlp.FAMILY)
    shape = dataset.train.input_spec.shape if encoding is None else (encoding.feature_count,)
    compute = ComputeConfig(policy.backend, policy.dtype, norm_group_size, DEVICE_AXIS)
    build_model = functools.partial(spec.build, np.zeros((2, *shape), np.float32), len(dataset.class_names), compute)
    return VectorNetwork(build_model, dataset, parallel, policy, seed, encoding=encoding)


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
