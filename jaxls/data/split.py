"""A split of a dataset: rows of a store, with their labels and groups."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import xxhash

from jaxls.data import partition
from jaxls.errors import InputError

_CHUNK_IMAGE_COUNT = 256

type InputKind = Literal["image", "vector"]


class InputSpec(NamedTuple):
    """Describes one stored example: an (H, W, C) image or a (D,) vector."""

    kind: InputKind
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        """The size of one example in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def plural_noun(self) -> str:
        """What messages call the examples."""
        return "images" if self.kind == "image" else "examples"


class Store(Protocol):
    """Holds (N, ...) examples, indexable by an array of rows. It is a NumPy array or a file."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def compute_digests(store: Store) -> np.ndarray:
    """Returns a hash of each image's pixels, as (N,) uint64."""
    chunks = np.split(np.arange(store.shape[0]), range(_CHUNK_IMAGE_COUNT, store.shape[0], _CHUNK_IMAGE_COUNT))
    return np.fromiter((xxhash.xxh3_64_intdigest(image) for rows in chunks for image in store[rows]), np.uint64)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Selects N rows of a store. An example's id is its index in the split."""

    store: Store
    rows: np.ndarray  # (N,) indices into the store
    labels: np.ndarray  # (N,) int32
    source_labels: np.ndarray  # (N,) before label noise and `--train_labels`
    store_digests: np.ndarray | None = None  # for each row of the store; `None` for a built-in dataset
    store_names: Sequence[str] | np.ndarray | None = None  # for each row of the store; `None` uses the row's index
    store_groups: np.ndarray | None = None  # for each row of the store; `None` if no two examples are related

    @classmethod
    def from_arrays(
        cls,
        store: Store,
        labels: np.ndarray,
        digests: np.ndarray | None = None,
        names: Sequence[str] | np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Split:
        """Returns a split of all N rows of `store`. The other arguments are (N,)."""
        rows = np.arange(len(labels))
        return cls(store, rows, labels.astype(np.int32), labels.astype(np.int32), digests, names, groups)

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.rows)

    @property
    def input_spec(self) -> InputSpec:
        """The kind, shape and dtype of one example."""
        shape = self.store.shape[1:]
        return InputSpec("vector" if len(shape) == 1 else "image", shape, self.store.dtype)

    @property
    def digests(self) -> np.ndarray:
        """The (N,) hashes of the images' pixels. A built-in dataset uses its row indices instead."""
        return self.rows.astype(np.uint64) if self.store_digests is None else self.store_digests[self.rows]

    @property
    def groups(self) -> np.ndarray | None:
        """The (N,) non-negative ids of the examples' groups, if any. All splits of a dataset use the same ids."""
        return None if self.store_groups is None else self.store_groups[self.rows]

    def read_inputs(self, ids: Any = slice(None)) -> np.ndarray:
        """Returns the (*ids.shape, ...) stored examples at `ids`, by default all of them."""
        return self.store[self.rows[ids]]

    def get_names(self, ids: Any = slice(None)) -> list[str]:
        """Returns the name of each example at `ids`: its file, its value of a table's id column, or its row index."""
        rows = self.rows[ids].tolist()
        return [str(row if self.store_names is None else self.store_names[row]) for row in rows]

    def select(self, ids: Any) -> Split:
        """Returns the examples at `ids`, which is an index array, a boolean mask or a slice."""
        return dataclasses.replace(
            self, rows=self.rows[ids], labels=self.labels[ids], source_labels=self.source_labels[ids]
        )

    def partition(self, sizes: dict[str, int]) -> dict[str, Split]:
        """Returns consecutive splits of the given `sizes`, by name."""
        ends = itertools.accumulate(sizes.values())
        return {
            name: self.select(slice(end - size, end)) for (name, size), end in zip(sizes.items(), ends, strict=True)
        }

    def stratified_split(self, count: int) -> tuple[Split, Split]:
        """Returns a deterministic sample of `count` examples and the rest, in order and in the class proportions.

        It ignores groups, so one part must not be used to test a model of the other; `hold_out` is for that.
        """
        order = np.argsort(partition.compute_class_quantiles(self.source_labels, np.ones(self.size)), kind="stable")
        return self.select(np.sort(order[:count])), self.select(np.sort(order[count:]))

    def subsample(self, count: int) -> Split:
        """Returns `count` examples: one of each class, and then whole groups in the class proportions."""
        groups = np.arange(self.size) if self.groups is None else partition.number_groups(self.groups)
        order = np.lexsort((groups, partition.compute_group_quantiles(self.source_labels, groups)[groups]))
        is_repeated_class = np.ones(self.size, bool)
        is_repeated_class[np.unique(self.source_labels[order], return_index=True)[1]] = False
        return self.select(np.sort(order[np.argsort(is_repeated_class, kind="stable")][:count]))

    def hold_out(self, count: int) -> tuple[Split, Split]:
        """Returns about `count` examples and the rest, stratified by class.

        Groups and identical examples stay in one split, and every class keeps an example in the rest.
        """
        if (groups := self.groups) is not None and partition.has_repeats(groups):
            is_held_out = partition.hold_out_groups(self.source_labels, groups, count)
            reason = f"each of their {len(np.unique(groups)):,} groups is the only one with some class"
        else:
            is_held_out = partition.hold_out_copies(self.source_labels, self.digests, count)
            reason = f"no class has two distinct {self.input_spec.plural_noun}"
        if not is_held_out.any():
            raise InputError(f"cannot hold out any of the {self.size} examples: {reason}")
        return self.select(is_held_out), self.select(~is_held_out)
