"""The records that a method's callbacks receive."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxls.errors import InputError
from jaxls.smoothing.examples import Examples, is_integer_array
from jaxls.smoothing.rows import (
    compute_cross_entropy,
    compute_log_probs,
    compute_probs,
    count_unmasked_classes,
    find_argmax,
    make_uniform_targets,
    restrict_rows,
    to_distributions,
)


def _make_argument_property(name: str) -> Any:
    """Returns a property for the optional argument `name`, which raises `InputError` if it was omitted."""

    def get_argument(record: Any) -> Any:
        if not record.has(name):
            raise InputError(f"this method requires the argument {name}=")
        return record.arguments[name]

    return property(get_argument)


@dataclasses.dataclass(frozen=True)
class _OptionalArguments:
    arguments: Mapping[str, Any]

    def has(self, name: str) -> bool:
        """Returns whether the caller passed the optional argument `name`."""
        return self.arguments.get(name) is not None


@dataclasses.dataclass(frozen=True)
class Task(_OptionalArguments):
    """The arguments of `Method.init`, as `init_fn` receives them. Reading an omitted one raises `InputError`.

    Attributes:
        num_classes: The number of classes, K.
        num_examples: The number of training examples, which is the exclusive upper bound of `ids`.
        num_epochs: The number of training epochs.
        class_counts: (K,) numbers of training examples per class.
    """

    num_classes = _make_argument_property("num_classes")
    num_examples = _make_argument_property("num_examples")
    num_epochs = _make_argument_property("num_epochs")
    class_counts = _make_argument_property("class_counts")


class Extras(Mapping[str, Any]):
    """The caller's additional keyword arguments. The names that callbacks read are recorded in `read_names`."""

    def __init__(self, keywords: dict[str, Any], read_names: set[str]) -> None:
        self.keywords, self.read_names = keywords, read_names

    def __getitem__(self, name: str) -> Any:
        self.read_names.add(name)
        return self.keywords[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keywords)

    def __len__(self) -> int:
        return len(self.keywords)

    def list_unread(self) -> list[str]:
        return [name for name in self.keywords if name not in self.read_names]


@dataclasses.dataclass(frozen=True)
class Batch(_OptionalArguments):
    """The input of a method's callbacks: B examples of K classes, with the caller's leading dimensions flattened.

    Reading an optional argument that the caller omitted raises `InputError`; check with `has`.

    Attributes:
        logits: Optional (B, K) logits, in float32 or wider. A masked class has a logit of -inf.
        ids: Optional (B,) indices of the examples in the dataset.
        key: An optional PRNG key.
        step: The optional optimizer step.
        extras: The caller's additional keyword arguments. Per-example arrays are flattened to (B, ...).
        examples: The validated logits, labels and weights.
        axis_name: The mapped axis over which the batch is sharded, or `None`.
    """

    examples: Examples
    extras: Extras
    axis_name: Any

    logits = _make_argument_property("logits")
    ids = _make_argument_property("ids")
    key = _make_argument_property("key")
    step = _make_argument_property("step")

    @property
    def labels(self) -> Array:
        """The (B, K) label distributions, which are one-hot for integer labels."""
        return to_distributions(self.examples.labels, self.examples.logits)

    @property
    def indices(self) -> Array | None:
        """The (B,) class indices, or `None` for float labels."""
        return self.examples.labels if is_integer_array(self.examples.labels) else None

    @property
    def weights(self) -> Array:
        """The (B,) example weights. An example of weight zero must not affect the state in `update_fn`."""
        return jnp.nan_to_num(self.examples.weights)

    @property
    def num_classes(self) -> int:
        """The number of classes, K, including masked ones."""
        return self.examples.logits.shape[-1]

    @property
    def present(self) -> Array:
        """A (B, K) boolean array that is false for masked classes."""
        return self.examples.logits != -jnp.inf

    @property
    def num_present(self) -> Array:
        """The (B, 1) numbers of unmasked classes, as floats."""
        return count_unmasked_classes(self.examples.logits)

    @property
    def uniform(self) -> Array:
        """The (B, K) uniform distributions over the unmasked classes."""
        return make_uniform_targets(self.examples.logits)

    @property
    def probs(self) -> Array:
        """The (B, K) softmax of the logits."""
        return compute_probs(self.logits)

    @property
    def log_probs(self) -> Array:
        """The (B, K) log-softmax of the logits."""
        return compute_log_probs(self.logits)

    @property
    def predictions(self) -> Array:
        """The (B, K) one-hot encoding of the argmax of the logits."""
        return to_distributions(find_argmax(self.logits), self.logits)

    def cross_entropy(self, targets: Array) -> Array:
        """Returns the (B,) losses -Σ targets·log p for (B, K) `targets`."""
        return compute_cross_entropy(self.logits, targets)

    def restrict(self, rows: Array) -> Array:
        """Returns the (B, K) `rows` renormalized over the unmasked classes. A row with no mass becomes uniform."""
        return restrict_rows(rows, self.examples.logits, default=self.uniform)

    def example_keys(self, key: Array) -> Array:
        """Returns (B,) PRNG keys that do not depend on the device count.

        Each is `key` folded with the example's id or, without `ids`, with its index in the global batch.
        """
        batch_size = len(self.weights)
        offset = 0 if self.axis_name is None else lax.axis_index(self.axis_name) * batch_size
        indices = self.ids if self.has("ids") else offset + jnp.arange(batch_size, dtype=jnp.int32)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
