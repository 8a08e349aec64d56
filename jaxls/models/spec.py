"""The interface of a model family, and the specification of one model."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from jaxls.data.preprocessing import Normalization
from jaxls.models.layers import Classifier, ComputeConfig


class ModelRequest(NamedTuple):
    """The settings that select a model."""

    name: str  # the value of `--model`
    width: float = 1  # the channel multiplier
    architecture: dict[str, Any] | None = None  # from a stored run; if set, no pretrained files are read
    legacy: bool = False  # whether the run was created in storage format 1


class ModelBuilder(Protocol):
    def __call__(self, sample: np.ndarray, num_classes: int, compute: ComputeConfig, seed: int) -> Classifier:
        """Returns an initialized model. `sample` holds normalized training images, (N, H, W, C)."""


class ModelSpec(NamedTuple):
    """A resolved `ModelRequest`, from which models are built."""

    family: ModelFamily
    build: ModelBuilder
    architecture: dict[str, Any] | None = None  # JSON that the run stores, if the name does not determine it
    normalization: Normalization | None = None  # what pretrained weights expect; `None` uses the dataset's


class ModelFamily(NamedTuple):
    """A group of `--model` values that share a constructor and capabilities.

    Attributes:
        matches: Returns whether a value of `--model` belongs to this family.
        create_spec: Resolves a request, and reads any pretrained files.
        names: The built-in names, which are suggested for a misspelled value.
        compute_fingerprints: Hashes a model's source code or weights without network access. The keys describe
            each input for error messages.
        is_path: Returns whether a value is a local path, which a run stores in absolute form.
        input_kinds: The kinds of input that it takes.
        is_pretrained: Whether it has a backbone and batch statistics that can be frozen.
        is_user_code: Whether the model is user code, which may change between training and prediction.
        is_resizable: Whether one model accepts several image sizes.
        uses_backend: Whether it convolves through `ComputeConfig.backend`.
    """

    matches: Callable[[str], bool]
    create_spec: Callable[[ModelRequest], ModelSpec]
    names: tuple[str, ...] = ()
    compute_fingerprints: Callable[[ModelRequest], dict[str, str]] = lambda request: {}
    is_path: Callable[[str], bool] = lambda name: False
    input_kinds: tuple[Literal["image", "vector"], ...] = ("image",)
    is_pretrained: bool = False
    is_user_code: bool = False
    is_resizable: bool = True
    uses_backend: bool = True
