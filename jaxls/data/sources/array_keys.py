"""Determines which arrays of an .npz file are the inputs and labels of which split."""

import re
from collections.abc import Collection

from jaxls.errors import InputError, abbreviate_names

_SPLIT_SUFFIXES = {"train": "train", "validation": "val", "test": "test"}
_SPLIT_PATTERNS = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev|eval", "test": "test(ing)?"}
_ROLE_PATTERNS = {
    "x": "xs?|images?|imgs?|features?|feats?|embeddings?|vectors?|inputs?|data",
    "y": "ys?|labels?|targets?",
    "groups": "groups?",
}
_HELD_OUT_KEY_PATTERNS = {
    "validation": "(?<![a-z])(x|y)?(val|valid|validation|dev|eval)(?![a-z])",
    "test": "(?<![a-z])(x|y)?test",
}


def find_split_keys(keys: Collection[str], source_name: str, *, legacy: bool = False) -> dict[str, tuple[str, str]]:
    """Returns the keys of the inputs and of the labels, for "train" and then for each other split that exists.

    Args:
        keys: The names of the arrays. x_train, y_train and their like take precedence over other names.
        source_name: The name of the file in error messages.
        legacy: Selects the rules of format 1, which ignores other names.
    """
    split_keys = {}
    for split, suffix in _SPLIT_SUFFIXES.items():
        x_keys, y_keys = (_match_keys(keys, split, role, legacy) for role in "xy")
        if split != "train" and not x_keys and not y_keys:
            continue
        if not x_keys or not y_keys:
            names = abbreviate_names(list(keys)) or "no arrays"
            raise InputError(f"{source_name} requires both x_{suffix} and y_{suffix}; it has {names}")
        for role, matches in (("x", x_keys), ("y", y_keys)):
            if len(matches) > 1:
                raise InputError(f"{source_name} has {abbreviate_names(matches)}; rename one to {role}_{suffix}")
        split_keys[split] = (x_keys[0], y_keys[0])
    patterns = [pattern for split, pattern in _HELD_OUT_KEY_PATTERNS.items() if split not in split_keys]
    for key in () if legacy else keys:
        if any(re.search(pattern, key.lower()) for pattern in patterns):
            raise InputError(
                f"{source_name} has {key}, which looks like a held-out split; use x_val, y_val, x_test and y_test"
            )
    return split_keys


def find_group_keys(keys: Collection[str]) -> dict[str, str]:
    """Returns the key of the group ids, such as groups_train, for each split that has them."""
    matches = {split: _match_keys(keys, split, "groups", False) for split in _SPLIT_SUFFIXES}
    return {split: split_matches[0] for split, split_matches in matches.items() if split_matches}


def find_input_key(keys: Collection[str], source_name: str) -> str:
    """Returns the key of the inputs to classify: the only key, that of the test inputs, or of the only inputs."""
    matches = _match_keys(keys, "test", "x", False) or [
        key for split in ("train", "validation") for key in _match_keys(keys, split, "x", False)
    ]
    if len(keys) != 1 and len(matches) != 1:
        raise InputError(
            f"{source_name} must have one array, or x_test; it has {abbreviate_names(list(keys)) or 'none'}"
        )
    return next(iter(matches or keys))


def _match_keys(keys: Collection[str], split: str, role: str, legacy: bool) -> list[str]:
    """Returns the keys that match the most specific pattern."""
    if (matches := [key for key in keys if key.lower() == f"{role}_{_SPLIT_SUFFIXES[split]}"]) or legacy:
        return matches[-1:]
    split_pattern, role_pattern = f"({_SPLIT_PATTERNS[split]})(.?set)?", f"({_ROLE_PATTERNS[role]})"
    patterns = [rf"{split_pattern}[\W_]?{role_pattern}|{role_pattern}[\W_]?{split_pattern}"]
    if split == "train":
        patterns += [role_pattern, *([f"arr_{'xy'.index(role)}"] if len(keys) == 2 and role != "groups" else [])]
    matches_by_pattern = ([key for key in keys if re.fullmatch(pattern, key.lower())] for pattern in patterns)
    return next(filter(None, matches_by_pattern), [])
