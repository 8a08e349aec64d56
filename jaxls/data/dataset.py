"""A dataset: its splits, class names and metadata."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from jaxls.data.groups import describe_groups, group_splits
from jaxls.data.pixel_range import BYTE_RANGE, PixelRange
from jaxls.data.rules import CURRENT_RULES, DataRules
from jaxls.data.split import InputKind, InputSpec, Split, Store, compute_digests
from jaxls.errors import InputError, abbreviate_names

__all__ = ["Dataset", "InputKind", "InputSpec", "Split", "Store", "compute_digests"]

_TEST_FRACTION = 0.2
_MAX_CLASS_NAME_CHARACTERS = 200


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
    rules: DataRules = CURRENT_RULES  # by which it was read and split
    extra_fingerprints: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as `compute_fingerprints` has

    @classmethod
    def from_splits(
        cls, splits: dict[str, Split], class_names: Sequence[str], cells: np.ndarray | None = None, **fields: Any
    ) -> Dataset:
        """Returns a dataset in which no example occurs in two splits, and no group in two that are made here.

        Args:
            splits: "train", and optionally "validation" and "test". Without "test", "validation" becomes the test
                split. Without either, a fifth of "train" is held out.
            class_names: The class names, in index order.
            cells: For a table, (rows of all `splits`, columns) values that are equal for equal cells.
            **fields: Other fields of the dataset.
        """
        if len(class_names) < 2:
            raise InputError(f"a classifier requires at least 2 classes, but the data has {list(class_names)}")
        if fields.get("rules", CURRENT_RULES).grouping == "related" and not fields.get("legacy"):
            splits, notes = group_splits(splits, cells)
            fields["notes"] = (*fields.get("notes", ()), *notes)
        else:
            splits = {name: dataclasses.replace(split, store_groups=None) for name, split in splits.items()}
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
            *describe_groups(splits),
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
        if self.rules.grouping == "related":
            groups = (split.groups for split in self.splits.values())
            parts["the groups"] = b"".join(each.astype(np.int64).tobytes() for each in groups if each is not None)
        fingerprints = {name: xxhash.xxh3_64_hexdigest(content) for name, content in parts.items()}
        return {**fingerprints, **self.extra_fingerprints}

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
