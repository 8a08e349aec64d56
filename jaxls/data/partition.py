"""Divides examples into parts that keep the class proportions, without dividing any group.

scikit-learn's `StratifiedGroupKFold` makes only equal parts, and is much slower; docs/groups.md has the measurements.
"""

from collections.abc import Sequence

import numpy as np

# The largest groups are placed one at a time. Each of the others holds under 1/5000 of the examples.
_MAX_GREEDY_GROUP_COUNT = 5000


def number_groups(keys: np.ndarray) -> np.ndarray:
    """Returns (N,) ids in [0, G) that are equal for equal (N,) `keys`, numbered in the order of first occurrence."""
    _, first_indices, ids = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[ids]


def has_repeats(groups: np.ndarray | None) -> bool:
    """Returns whether any of the (N,) `groups` has several examples."""
    return groups is not None and len(np.unique(groups)) < len(groups)


def find_components(sources: np.ndarray, targets: np.ndarray, node_count: int) -> np.ndarray:
    """Returns the (node_count,) connected component of each node, given the (E,) ends of the edges."""
    from scipy.sparse import coo_array, csgraph  # here, because most data has no copies and SciPy is slow to import

    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]


def compute_class_quantiles(labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Shuffles groups of `sizes` examples, and returns each group's quantile within its class, in [0, 1]."""
    permutation = _shuffle_indices(len(labels))
    class_order = permutation[np.argsort(labels[permutation], kind="stable")]
    class_sizes, labels, sizes = np.bincount(labels, sizes), labels[class_order], sizes[class_order]
    class_starts = class_sizes.cumsum() - class_sizes
    quantiles = np.empty(len(labels))
    quantiles[class_order] = (sizes.cumsum() - class_starts[labels] - sizes / 2) / class_sizes[labels]
    return quantiles


def compute_group_quantiles(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the (G,) quantile of each of the (N,) `groups`, in [0, G), among those with the same rarest class."""
    return compute_class_quantiles(_find_rarest_labels(labels, groups), np.bincount(groups))


def assign_parts(labels: np.ndarray, groups: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Returns the (N,) part of each example. It is deterministic, and a group may have several labels.

    Args:
        labels: (N,) class indices.
        groups: (N,) ids. Examples with the same id get the same part.
        fractions: The positive fraction of every class that each part should get. They sum to 1.
    """
    groups = number_groups(groups)
    sizes, class_sizes = np.bincount(groups), np.bincount(labels)
    permutation = _shuffle_indices(len(sizes))
    order = permutation[np.argsort(-sizes[permutation], kind="stable")]
    parts, counts = np.full(len(sizes), -1), np.zeros((len(fractions), len(class_sizes) + 1))
    # The last column counts all classes. Each group goes where it adds least to the chi-squared statistic.
    targets = np.outer(fractions, [*np.maximum(class_sizes, 1), len(labels)])
    sorted_labels, ends = labels[np.argsort(groups, kind="stable")], sizes.cumsum()
    for group in order[:_MAX_GREEDY_GROUP_COUNT]:
        classes, added = np.unique(sorted_labels[ends[group] - sizes[group] : ends[group]], return_counts=True)
        classes, added = np.concatenate([classes, [-1]]), np.concatenate([added, [sizes[group]]])
        costs = (added * (2 * counts[:, classes] + added) / targets[:, classes]).sum(1)
        parts[group] = costs.round(9).argmin()  # rounded, so that ties do not depend on the order of summation
        counts[parts[group], classes] += added
    example_parts = parts[groups]
    if (is_pending := example_parts < 0).any():
        example_parts[is_pending] = _fill_parts(labels[is_pending], groups[is_pending], (targets - counts)[:, :-1])
    return example_parts


def hold_out_groups(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Returns an (N,) mask of about `count` examples in whole `groups`, which leaves an example of every class.

    It selects nothing only if every group has a class that no other has.
    """
    groups = number_groups(groups)
    fraction = min(count, len(labels) - 0.5) / len(labels)
    is_held_out = assign_parts(labels, groups, (1 - fraction, fraction)) == 1
    sizes = np.bincount(groups)[groups]
    for label in np.setdiff1d(labels, labels[~is_held_out]):
        if is_held_out[indices := np.flatnonzero(labels == label)].all():
            is_held_out &= groups != groups[indices[sizes[indices].argmin()]]
    if is_held_out.any():
        return is_held_out
    group_counts = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0])
    candidates = np.flatnonzero(~np.isin(groups, groups[group_counts[labels] == 1]))
    return groups == groups[candidates[sizes[candidates].argmin()]] if len(candidates) else is_held_out


def hold_out_copies(labels: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Like `hold_out_groups`, for groups of equal `keys` that are small and have one label each."""
    groups = number_groups(keys)
    sizes, labels = np.bincount(groups), labels[np.unique(groups, return_index=True)[1]]
    order = np.argsort(compute_class_quantiles(labels, sizes), kind="stable")
    order = np.delete(order[::-1], np.unique(labels[order[::-1]], return_index=True)[1])[::-1]
    return np.isin(groups, order[: 1 + np.abs(sizes[order].cumsum() - count).argmin()] if len(order) else [])


def _fill_parts(labels: np.ndarray, groups: np.ndarray, deficits: np.ndarray) -> np.ndarray:
    """Divides many small groups in proportion to the (parts, K) number of examples that each part lacks."""
    groups = number_groups(groups)
    rarest_labels, bounds = _find_rarest_labels(labels, groups), np.maximum(deficits, 1e-9).cumsum(0)
    quantiles = compute_class_quantiles(rarest_labels, np.bincount(groups))
    parts = np.zeros(len(quantiles), int)
    for bound in bounds[:-1] / bounds[-1]:
        parts += quantiles > bound[rarest_labels]
    return parts[groups]


def _find_rarest_labels(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the (G,) label of each group whose class is the smallest."""
    order = np.lexsort((labels, np.bincount(labels)[labels]))
    return labels[order[np.unique(groups[order], return_index=True)[1]]]


def _shuffle_indices(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # unlike Generator's, a stream that NumPy keeps stable
