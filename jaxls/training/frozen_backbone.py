"""The stages around training a head alone: feature extraction before it, and merging the head after it."""

import dataclasses
import functools

import numpy as np

from jaxls.data.dataset import Split
from jaxls.models.layers import Classifier, Head, LinearProbe
from jaxls.models.variables import ModelVariables
from jaxls.training.feature_cache import FeatureCache
from jaxls.training.network import Network, VectorNetwork

# About that of a ResNet's own features, so that one learning rate suits a head with and without a frozen backbone.
_FEATURE_STD = 0.25


class _FeatureStore:
    """A `Store` of one split's features, under the rows that its images have, so that file names still apply."""

    def __init__(self, features: np.ndarray, rows: np.ndarray) -> None:
        self._features, self._index_of_row = features, np.zeros(rows.max() + 1, np.intp)
        self._index_of_row[rows] = np.arange(len(rows))
        self.shape, self.dtype = (len(self._index_of_row), features.shape[1]), features.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._features[self._index_of_row[rows]]


def extract_features(backbone: Network, variables: ModelVariables, *, data_dir: str | None = None) -> VectorNetwork:
    """Returns a linear model on the features that `backbone` with `variables` computes for its dataset.

    They are cached under `data_dir`, a value of `--data_dir`, except on several hosts, whose caches may differ.
    """
    cache = None if backbone.parallel.spans_hosts else FeatureCache(backbone, variables, data_dir)
    replicate_variables = functools.cache(lambda: backbone.parallel.replicate(variables))

    def compute_features(split: Split) -> np.ndarray:
        return backbone.evaluator.compute_features(replicate_variables(), split)

    @functools.cache  # in cross-validation, two splits are the same
    def replace_images(split: Split) -> Split:
        features = cache.get_features(split, compute_features) if cache else compute_features(split)
        return dataclasses.replace(split, store=_FeatureStore(features, split.rows))

    dataset = backbone.dataset.replace(**{name: replace_images(each) for name, each in backbone.dataset.splits.items()})
    head_shape = (dataset.train.input_spec.shape[0], len(dataset.class_names))

    def build_probe(seed: int) -> Classifier:
        return LinearProbe(Head(np.zeros(head_shape)))

    return VectorNetwork(build_probe, dataset, backbone.parallel, backbone.policy, seed=0, target_std=_FEATURE_STD)


def merge_head(backbone: ModelVariables, probe: ModelVariables) -> ModelVariables:
    """Returns `backbone` with the trained head of `probe`, into which the features' normalization is folded."""
    mean, std = np.asarray(probe.normalization.mean), np.asarray(probe.normalization.std)
    kernel = np.asarray(probe.params["head"]["kernel"]) / std[:, None]
    bias = np.asarray(probe.params["head"]["bias"]) - mean @ kernel
    return backbone._replace(params=backbone.params | {"head": {"kernel": kernel, "bias": bias}})
