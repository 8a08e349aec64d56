"""Joins the examples that must share a split: the groups that the user gives, and the copies of an example."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxls.data.image_copies import find_image_copies
from jaxls.data.partition import find_components, has_repeats, number_groups
from jaxls.data.repeated_rows import find_repeated_rows
from jaxls.data.signatures import read_signatures
from jaxls.data.split import Split

# Copies may not chain the user's groups into one that holds more than this fraction of the examples.
_MAX_CHAINED_FRACTION = 0.2
_MAX_UNCHECKED_GROUP_COUNT = 2


def group_splits(splits: dict[str, Split], cells: np.ndarray | None) -> tuple[dict[str, Split], list[str]]:
    """Returns `splits` with their final groups, and notes for the user. `cells` is as in `Dataset.from_splits`."""
    given_groups, digests = _concatenate_groups(splits), np.concatenate([split.digests for split in splits.values()])
    indices = np.arange(len(digests))
    notes: list[str] = []
    if splits["train"].store_digests is None:  # the digests are row indices, which repeat between stores
        return splits, notes
    labels = np.concatenate([split.labels for split in splits.values()])
    if splits["train"].input_spec.kind == "image":
        signatures = np.concatenate([read_signatures(split.store, split.rows) for split in splits.values()])
        copy_ids, description = find_image_copies(signatures, labels), "Resized or recompressed copies of an image"
    else:
        arrays = [_read_vectors(split) for split in splits.values()] if cells is None else [cells]
        copy_ids, is_common = find_repeated_rows(arrays, labels)
        description = "Rows that repeat far above chance"
        digests = digests + np.where(is_common, indices, 0).astype(np.uint64)
    copy_ids = join_groups(copy_ids, digests)
    if len(np.unique(copy_ids)) < len(np.unique(digests)):
        sizes = np.bincount(copy_ids)
        notes.append(f"{description} share a group: {sizes[sizes > 1].sum():,} in {(sizes > 1).sum():,} groups")
    groups = copy_ids if given_groups is None else _join_given_groups(given_groups, copy_ids)
    ends, is_grouped = np.cumsum([split.size for split in splits.values()]), has_repeats(groups)
    return {
        name: dataclasses.replace(
            split,
            store_digests=_scatter_to_store(split, digests[end - split.size : end], split.store_digests),
            store_groups=_scatter_to_store(split, groups[end - split.size : end]) if is_grouped else None,
        )
        for (name, split), end in zip(splits.items(), ends, strict=True)
    }, notes


def join_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns (N,) ids in [0, G) that are equal for examples connected by equal values of (N,) `first` or `second`."""
    if not (has_repeats(first) and has_repeats(second)):
        return number_groups(first if has_repeats(first) else second)
    first, second = number_groups(first), number_groups(second)
    return number_groups(find_components(first, len(first) + second, 2 * len(first))[first])


def count_shared_examples(splits: Mapping[str, Split]) -> dict[str, int]:
    """Returns, for each held-out split that has any, the number of its examples whose group is also in training."""
    train = splits["train"]
    counts = {
        name: int(np.isin(split.groups, train.groups).sum())
        for name, split in splits.items()
        if split is not train and split.groups is not None and train.groups is not None
    }
    return {name: count for name, count in counts.items() if count}


def describe_groups(splits: Mapping[str, Split]) -> list[str]:
    """Returns lines for the user on the number of groups in each split, and on groups that the splits share."""
    groups, lines = {name: split.groups for name, split in splits.items() if split.groups is not None}, []
    if any(map(has_repeats, groups.values())):
        lines.append("Groups: " + ", ".join(f"{len(np.unique(each)):,} {name}" for name, each in groups.items()))
    return lines + [
        f"Your splits share groups: {count:,} of the {splits[name].size:,} {name} examples have a copy or a member "
        f"of their group in training, so {name} metrics may be better than on new groups"
        for name, count in count_shared_examples(splits).items()
    ]


def _concatenate_groups(splits: dict[str, Split]) -> np.ndarray | None:
    """Returns the given groups of all examples. In a split without any, each example is its own."""
    if all(split.groups is None for split in splits.values()):
        return None
    groups = np.concatenate(
        [np.full(each.size, -1) if each.groups is None else each.groups for each in splits.values()]
    )
    return number_groups(np.where(groups < 0, -1 - np.arange(len(groups)), groups))


def _join_given_groups(given_groups: np.ndarray, copy_ids: np.ndarray) -> np.ndarray:
    """A row or a placeholder image that many patients have would otherwise leave nothing to hold out."""
    groups = join_groups(given_groups, copy_ids)
    member_counts = np.bincount(groups[np.unique(given_groups, return_index=True)[1]])
    is_large = np.bincount(groups) > _MAX_CHAINED_FRACTION * len(groups)
    is_chained = is_large & (member_counts > _MAX_UNCHECKED_GROUP_COUNT)
    return number_groups(np.where(is_chained[groups], -1 - given_groups, groups))


def _read_vectors(split: Split) -> np.ndarray:
    is_whole_array = isinstance(split.store, np.ndarray) and np.array_equal(split.rows, np.arange(len(split.store)))
    return np.asarray(split.store) if is_whole_array else split.read_inputs()


def _scatter_to_store(split: Split, values: np.ndarray, store_values: np.ndarray | None = None) -> np.ndarray:
    """Returns a value for each row of the store: `values` at the rows of `split`, and `store_values` elsewhere."""
    result = np.zeros(split.store.shape[0], values.dtype) if store_values is None else store_values.copy()
    result[split.rows] = values
    return result
