"""Datasets and their splits."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import xxhash

from jaxls.data.pixel_range import BYTE_RANGE, PixelRange
from jaxls.errors import InputError, abbreviate_names

_TEST_FRACTION = 0.2
_MAX_CLASS_NAME_CHARACTERS = 200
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

    @classmethod
    def from_arrays(
        cls,
        store: Store,
        labels: np.ndarray,
        digests: np.ndarray | None = None,
        names: Sequence[str] | np.ndarray | None = None,
    ) -> Split:
        """Returns a split of all N rows of `store`, with (N,) `labels` and optional (N,) `digests` and `names`."""
        return cls(store, np.arange(len(labels)), labels.astype(np.int32), labels.astype(np.int32), digests, names)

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
        """Returns `count` examples and the rest. The split is deterministic, and keeps order and class proportions."""
        order = np.argsort(_compute_class_quantiles(self.source_labels, np.ones(self.size)), kind="stable")
        return self.select(np.sort(order[:count])), self.select(np.sort(order[count:]))

    def subsample(self, count: int) -> Split:
        """Returns `count` examples like `stratified_split`, but selects one of each class before any second one."""
        order = np.argsort(_compute_class_quantiles(self.source_labels, np.ones(self.size)), kind="stable")
        is_repeated_class = np.ones(self.size, bool)
        is_repeated_class[np.unique(self.source_labels[order], return_index=True)[1]] = False
        return self.select(np.sort(order[np.argsort(is_repeated_class, kind="stable")][:count]))

    def hold_out(self, count: int) -> tuple[Split, Split]:
        """Returns about `count` examples and the rest, stratified by class.

        Identical images stay in the same split, and every class keeps an example in the rest.
        """
        _, first_ids, group_ids = np.unique(self.digests, return_index=True, return_inverse=True)
        first_ids, group_ids = np.unique(first_ids[group_ids], return_inverse=True)  # numbered in the split's order
        sizes, labels = np.bincount(group_ids), self.source_labels[first_ids]
        order = np.argsort(_compute_class_quantiles(labels, sizes), kind="stable")
        order = np.delete(order[::-1], np.unique(labels[order[::-1]], return_index=True)[1])[::-1]
        if not len(order):
            noun = self.input_spec.plural_noun
            raise InputError(f"cannot hold out any of the {self.size} examples: no class has two distinct {noun}")
        is_held_out = np.isin(group_ids, order[: 1 + np.abs(sizes[order].cumsum() - count).argmin()])
        return self.select(is_held_out), self.select(~is_held_out)


def _compute_class_quantiles(labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Shuffles groups of `sizes` examples, and returns each group's quantile within its class, in [0, 1]."""
    # RandomState's stream, unlike Generator's, is stable across NumPy versions.
    permutation = np.random.RandomState(0).permutation(len(labels))
    class_order = permutation[np.argsort(labels[permutation], kind="stable")]
    class_sizes, labels, sizes = np.bincount(labels, sizes), labels[class_order], sizes[class_order]
    quantiles = np.empty(len(labels))
    quantiles[class_order] = (sizes.cumsum() - (class_sizes.cumsum() - class_sizes)[labels] - sizes / 2) / class_sizes[
        labels
    ]
    return quantiles


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Holds the splits, the class names and the metadata of a dataset."""

    train: Split
    test: Split
    class_names: tuple[str, ...]
    validation: Split | None = None
    flip_by_default: bool = False  # whether a horizontal flip is known to preserve the class
    file_names: Sequence[str] | None = None  # for each row of the training store
    source_train_size: int | None = None  # before anything was dropped or held out, if that is not `train.size`
    pixel_range: PixelRange = BYTE_RANGE
    notes: tuple[str, ...] = ()  # messages for the user about dropped or ignored data
    legacy: bool = False  # whether it follows the rules in legacy.py
    has_own_test: bool = True  # whether the source has a held-out split; if not, `test` comes from its training data
    table_encoding: dict[str, Any] | None = None  # JSON that maps a table's columns to features

    @classmethod
    def from_splits(cls, splits: dict[str, Split], class_names: Sequence[str], **fields: Any) -> Dataset:
        """Returns a dataset in which no image occurs in two splits.

        Args:
            splits: "train", and optionally "validation" and "test". Without "test", "validation" becomes the test
                split. Without either, a fifth of "train" is held out.
            class_names: The class names, in index order.
            **fields: Other fields of the dataset.
        """
        if len(class_names) < 2:
            raise InputError(f"a classifier requires at least 2 classes, but the data has {list(class_names)}")
        train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
        if test is None and not fields.get("legacy"):
            validation, test = None, validation
        dataset = cls(train, test or train, tuple(class_names), validation, source_train_size=train.size, **fields)
        if test is None:
            test, train = dataset._hold_out(max(1, round(_TEST_FRACTION * train.size)))
            dataset = dataset.replace(train=train, test=test, has_own_test=False)
        return dataset if dataset.legacy else dataset._drop_held_out_duplicates()

    @property
    def splits(self) -> dict[str, Split]:
        """The existing splits, by name."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    @property
    def held_out_splits(self) -> dict[str, Split]:
        """The validation split, if any, and then the test split, by name."""
        return {name: split for name, split in self.splits.items() if name != "train"}

    @property
    def has_noisy_validation(self) -> bool:
        """Whether some validation labels are known to be wrong."""
        return self.validation is not None and bool((self.validation.labels != self.validation.source_labels).any())

    def replace(self, **changes: Any) -> Dataset:
        """Returns a copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)

    def merge_test(self) -> Dataset:
        """Returns a copy that trains on a test split which was held out from the training data; `test` is `train`."""
        if self.has_own_test or self.test is self.train:
            return self
        arrays = {
            name: np.concatenate([getattr(self.train, name), getattr(self.test, name)])
            for name in ("rows", "labels", "source_labels")
        }
        merged = dataclasses.replace(self.train, **arrays).select(np.argsort(arrays["rows"]))
        return self.replace(train=merged, test=merged)

    def with_validation(self, fraction: float) -> Dataset:
        """Returns a copy in which `fraction` of the training split is held out for validation."""
        count = round(fraction * self.train.size)
        if not 0 < count < self.train.size:
            raise InputError(f"--validation_fraction={fraction} holds out {count} of {self.train.size} examples")
        validation, train = self._hold_out(count)
        return self.replace(train=train, validation=validation)

    def with_train_examples(self, count: int) -> Dataset:
        """Returns a copy whose training split is a stratified subset of `count` examples."""
        if count > self.train.size:
            raise InputError(f"--train_examples={count} exceeds the {self.train.size} training examples")
        if self.legacy:
            return self.replace(train=self.train.stratified_split(count)[0])
        if count < (class_count := len(np.unique(self.train.source_labels))):
            raise InputError(f"--train_examples={count} cannot cover all {class_count:,} classes")
        return self.replace(train=self.train.subsample(count))

    def check_classes_are_trained(self, cause: str, expected_labels: np.ndarray | None = None) -> None:
        """Raises `InputError`, naming `cause`, if a class of any split or of `expected_labels` has no training data."""
        labels = [split.source_labels for split in self.splits.values()]
        labels += [] if expected_labels is None else [expected_labels]
        if len(missing := np.setdiff1d(np.concatenate(labels), self.train.labels)) and not self.legacy:
            names = abbreviate_names([self.class_names[index] for index in missing])
            raise InputError(f"{cause} leaves no training example of these classes: {names}")

    def describe(self) -> str:
        """Returns a summary for the user: the classes, the size of each split, and the notes."""
        class_names = [name if name.isprintable() else ascii(name) for name in self.class_names]
        splits = {name: split for name, split in self.splits.items() if name == "train" or split is not self.train}
        lines = [
            f"{len(class_names):,} classes: {abbreviate_names(class_names, _MAX_CLASS_NAME_CHARACTERS)}",
            f"{self.train.input_spec.plural_noun.capitalize()}: "
            + ", ".join(f"{split.size:,} {name}" for name, split in splits.items()),
            *self.notes,
        ]
        may_overlap = self.legacy and self.train.store_digests is not None and "test" in splits
        if may_overlap and (count := np.isin(self.test.digests, self.train.digests).sum()):
            lines += [
                f"This run keeps the splits of 0.4.0, in which {count:,} test images have a duplicate in training."
            ]
        return "\n".join(lines)

    def compute_fingerprints(self) -> dict[str, str]:
        """Returns a hash of each part of the data, keyed by the part's description in errors."""
        parts: dict[str, Any] = {"the class names": ascii(self.class_names).encode()}
        for name in ("train", "validation", "test"):
            split = self.splits.get(name, self.train.select([]))
            parts |= {f"the {name} {split.input_spec.plural_noun}": split.digests, f"the {name} labels": split.labels}
        return {name: xxhash.xxh3_64_hexdigest(content) for name, content in parts.items()}

    def _hold_out(self, count: int) -> tuple[Split, Split]:
        return self.train.stratified_split(count) if self.legacy else self.train.hold_out(count)

    def _drop_held_out_duplicates(self) -> Dataset:
        kept_splits: dict[str, Any] = {"test": self.test}
        notes, noun = self.notes, self.train.input_spec.plural_noun
        for name in [name for name in ("validation", "train") if name in self.splits]:
            split = self.splits[name]
            is_duplicate = np.isin(split.digests, np.concatenate([kept.digests for kept in kept_splits.values()]))
            if is_duplicate.any():
                counts = f"{is_duplicate.sum():,} of {split.size:,}"
                notes += (f"Duplicates of held-out {noun} dropped from {name}: {counts}",)
            kept_splits[name] = split.select(~is_duplicate)
        if "validation" in kept_splits and not kept_splits["validation"].size:
            kept_splits["validation"] = None
        dataset = self.replace(**kept_splits, notes=notes)
        cause = f"dropping the duplicates of held-out {noun}" if notes != self.notes else "the data"
        dataset.check_classes_are_trained(cause, self.train.labels)
        return dataset
