"""Determines which directories of a dataset are splits and which are classes, and rejects ambiguous layouts."""

import itertools
import re
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxls.data.classes import normalize_class_name
from jaxls.data.image_files import iterate_images, list_image_directories
from jaxls.errors import InputError, abbreviate_names

SPLITS = ("train", "validation", "test")
# A name that matches several patterns, such as train_val, belongs to the first split.
_SPLIT_PATTERNS = {
    "train": "train(?:ing)?|trn",
    "test": "test(?:ing)?|tst",
    "validation": "val(?:id(?:ation)?)?|eval(?:uation)?|holdout|dev",
}
_PLAIN_SPLIT_NAME = re.compile("train(ing)?|test(ing)?|val(id(ation)?)?", re.IGNORECASE)
_PLAUSIBLE_CLASS_NAMES = ("valid", "dev")
_STOP_WORD_PATTERN = "sets?|data|images?|imgs?|photos?|pictures?|files?|split|dir|folder|part|unknown|unlabell?ed"
_GENERIC_WORD = re.compile(f"(?:{'|'.join((*_SPLIT_PATTERNS.values(), _STOP_WORD_PATTERN))})+")
_IMAGES_NAME = re.compile(
    r"(.*[\W_])?(images?|imgs?)[\W_]*part[\W_]*\d+|(jpeg)?(images?|imgs?)[\W_]*\d*", re.IGNORECASE
)
_ANNOTATIONS_NAME = re.compile("masks?|labels?|annotations?|segmentation.*|ground.?truths?|gt", re.IGNORECASE)
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
_LAYOUT_HINT = "arrange the images as CLASS/FILE or SPLIT/CLASS/FILE"


class LabeledFile(NamedTuple):
    """Holds an image's path and its class name."""

    path: Path
    class_name: str


class Layout(NamedTuple):
    """Holds the labeled files of each split."""

    files: dict[str, list[LabeledFile]]  # by split, "train" first
    notes: tuple[str, ...] = ()  # messages for the user about ignored directories
    groups: np.ndarray | None = None  # an id for each file, in the order of `files`


# (a held-out directory without class directories, its split, the classes) -> its files, or `None` if it has no labels
type AnnotationReader = Callable[[Path, str, Collection[str]], list[LabeledFile] | None]


class _ParsedName(NamedTuple):
    """A parsed directory name: `cifar_trainset` has the split "train" and the other words ("cifar",)."""

    split: str | None
    other_words: tuple[str, ...]


def find_layout(root: Path, read_annotations: AnnotationReader) -> Layout:
    """Returns the labeled files of each split under `root`, or raises `InputError` if the layout is ambiguous."""
    children = list_image_directories(root)
    if len(children) == 1 and list_image_directories(children[0]):  # a wrapper, such as an archive's root directory
        return find_layout(children[0], read_annotations)
    nested_splits = {_parse_name(path).split for path in children if _parse_name(path).split and _list_classes(path)}
    if "train" in nested_splits:
        layout = _read_splits_above_classes(children, read_annotations)
    else:
        _check_class_directories(root, children, has_held_out_split=bool(nested_splits))
        layout = _read_splits_inside_classes(children) or Layout({"train": list_labeled_files(root, children)})
    _check_no_nested_splits(layout)
    return layout


def list_labeled_files(parent: Path, class_directories: Sequence[Path]) -> list[LabeledFile]:
    """Returns the images in `class_directories`, labeled by directory name. `parent` is named if there are none."""
    if not class_directories:
        if any(iterate_images(parent)):
            raise InputError(f"{parent} contains images but no class directories, so they have no labels")
        raise InputError(f"{parent} contains no class directories with images")
    return [
        LabeledFile(path, normalize_class_name(directory.name))
        for directory in class_directories
        for path in iterate_images(directory)
    ]


def parse_split_name(name: str) -> str | None:
    """Returns the split that a word of `name` denotes, if any does."""
    return _parse_words(_separate_words(name)).split


def is_annotations_name(name: str) -> bool:
    """Returns whether a word of `name` denotes masks or other annotations."""
    return any(map(_ANNOTATIONS_NAME.fullmatch, re.findall("[a-z]+", _separate_words(name))))


def _separate_words(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _parse_name(directory: Path) -> _ParsedName:
    name = _separate_words(directory.name)
    # A split name inside a word (mnisttrain) matches only if its counterpart exists: "contest" and "oval" are classes.
    if not any(map(_GENERIC_WORD.fullmatch, re.findall("[a-z]+", name))):
        for word, counterpart in (("train", "test"), ("train", "val"), ("test", "train"), ("val", "train")):
            if word in directory.name and directory.with_name(directory.name.replace(word, counterpart)).is_dir():
                name = name.replace(word, f" {word} ")
    return _parse_words(name)


def _parse_words(name: str) -> _ParsedName:
    words = re.findall(r"[a-z]+|[^\W\d_a-z]+", name)
    generic_text = " ".join(filter(_GENERIC_WORD.fullmatch, words))
    split = next((split for split, pattern in _SPLIT_PATTERNS.items() if re.search(pattern, generic_text)), None)
    return _ParsedName(split, tuple(word for word in words if not _GENERIC_WORD.fullmatch(word)))


def _is_generic(directory: Path) -> bool:
    """Returns whether the name has only generic words, like `images` and `test_set`. A number may name a class."""
    return not _parse_name(directory).other_words and any(map(str.isalpha, directory.name))


def _list_classes(split_directory: Path, known_names: Container[str] = ()) -> list[Path]:
    """Returns the class directories, skipping a wrapper such as train/train/ unless it is in `known_names`."""
    children = list_image_directories(split_directory)
    is_single = len(children) == 1 and children[0].name not in known_names
    if is_single and (children[0].name == split_directory.name or _is_generic(children[0])):
        return _list_classes(children[0], known_names)
    return children


def _group_by_split(directories: Iterable[Path]) -> dict[str, Path]:
    """A plain name such as `train` or `val` takes precedence over `trainval` or `eval`."""
    by_split: dict[str, Path] = {}
    for path in sorted(directories, key=lambda path: not _PLAIN_SPLIT_NAME.fullmatch(path.name)):
        if (split := _parse_name(path).split) and (first := by_split.setdefault(split, path)) != path:
            has_lower_precedence = _PLAIN_SPLIT_NAME.fullmatch(first.name) and not _PLAIN_SPLIT_NAME.fullmatch(
                path.name
            )
            if not (has_lower_precedence and _is_generic(path)):
                raise InputError(f"{first} and {path} name the same split; keep one")
    return {split: by_split[split] for split in SPLITS if split in by_split}


def _has_split_pair(directories: Iterable[Path]) -> bool:
    """Returns whether two names differ only in the split: cat_train and cat_test, not bullet_train and test_tube."""
    names = {name for name in map(_parse_name, directories) if name.split}
    return any(name.split != "train" and _ParsedName("train", name.other_words) in names for name in names)


def _read_splits_above_classes(children: list[Path], read_annotations: AnnotationReader) -> Layout:
    by_split = _group_by_split(path for path in children if _is_generic(path) or _list_classes(path))
    ignored_directories = [path for path in children if path not in by_split.values()]
    if ignored_directories and not (
        _has_split_pair(by_split.values()) or any(map(_is_generic, list(by_split.values())[1:]))
    ):
        raise InputError(
            f"cannot determine whether {by_split['train']} is a split or a class like {ignored_directories[0]}; "
            "if it is a split, set --dataset to it, and if a class, rename it"
        )
    ignored_names = [path.name for path in ignored_directories]
    notes = [f"Ignored directories that are not splits: {abbreviate_names(ignored_names)}"] if ignored_names else []
    files, train_names = {}, {path.name for path in _list_classes(by_split["train"])}
    for split, directory in by_split.items():
        if class_directories := _list_classes(directory, train_names):
            files[split] = list_labeled_files(directory, class_directories)
        elif annotated_files := read_annotations(directory, split, set(map(normalize_class_name, train_names))):
            files[split] = annotated_files
        elif split == "test" and not _list_tables(directory, ".txt"):
            notes.append(f"Ignored unlabeled split: {directory}")
        else:
            raise _make_flat_split_error(directory)
    return Layout(files, tuple(notes))


def _check_class_directories(root: Path, children: list[Path], has_held_out_split: bool) -> None:
    """Rejects directories that would be read as classes, but look like splits or parts of an annotated dataset."""
    names = {path: _parse_name(path) for path in children}
    train_directories = [path for path in children if names[path].split == "train"]
    held_out_directories = [path for path in children if names[path].split not in (None, "train")]
    if train_directories and (has_held_out_split or _has_split_pair(children)):
        raise _make_flat_split_error(train_directories[0])
    has_plain_class = any(name.split is None for name in names.values())
    for path in held_out_directories:
        if _list_classes(path) or (
            has_plain_class and _is_generic(path) and path.name.lower() not in _PLAUSIBLE_CLASS_NAMES
        ):
            raise InputError(
                f"{path} looks like a split, but {root} has no train directory; "
                "move it away if it is a split, and rename it if it is a class"
            )
    for path in train_directories:
        if _is_generic(path) and re.search(_STOP_WORD_PATTERN, path.name.lower()):
            raise _make_flat_split_error(path)
    annotations = [*(path for path in root.iterdir() if _ANNOTATIONS_NAME.fullmatch(path.name)), *_list_tables(root)]
    for path in children:
        if annotations and _IMAGES_NAME.fullmatch(path.name):
            raise InputError(
                f"{root} contains {annotations[0].name} beside {path.name}, which does not look like a class; "
                f"list the images and their labels in a table, or {_LAYOUT_HINT}"
            )


def _read_splits_inside_classes(class_directories: list[Path]) -> Layout | None:
    """Reads CLASS/SPLIT/FILE. Returns `None` if the class directories contain no splits."""
    children = {path: list_image_directories(path) for path in class_directories}
    held_out_count = sum(
        any(_is_generic(path) and _parse_name(path).split not in (None, "train") for path in paths)
        for paths in children.values()
    )
    all_generic = filter(_is_generic, itertools.chain(*children.values()))
    if held_out_count < 2 and not any(map(_has_split_pair, [*children.values(), all_generic])):
        return None
    files: dict[str, list[LabeledFile]] = {"train": [], "validation": [], "test": []}
    for directory, paths in children.items():
        by_split = _group_by_split(paths)
        inner_names = [{path.name for path in list_image_directories(split_path)} for split_path in by_split.values()]
        if len(inner_names) > 1 and len(set.intersection(*inner_names)) > 1:
            raise InputError(f"{directory} looks like a complete dataset, with splits and classes; set --dataset to it")
        for path in iterate_images(directory):
            parent = directory / path.relative_to(directory).parts[0]
            if parent not in by_split.values():
                raise InputError(f"{path} is in no split, while other images are in CLASS/SPLIT/; {_LAYOUT_HINT}")
            files[_parse_name(parent).split or ""].append(LabeledFile(path, normalize_class_name(directory.name)))
    if not files["train"]:
        raise InputError(f"the classes in {class_directories[0].parent} have no train directory; {_LAYOUT_HINT}")
    return Layout({split: labeled_files for split, labeled_files in files.items() if labeled_files})


def _check_no_nested_splits(layout: Layout) -> None:
    """Rejects training images that come from both a nested train and held-out directory, as in cat/images/test."""
    directories = {
        parent for path in {file.path.parent for file in layout.files["train"]} for parent in (path, *path.parents)
    }
    for parent, siblings in itertools.groupby(
        sorted(directories, key=lambda path: path.parent), lambda path: path.parent
    ):
        if _has_split_pair(filter(_is_generic, siblings)):
            raise InputError(f"{parent} contains splits that would all be trained on; {_LAYOUT_HINT}")


def _list_tables(directory: Path, *other_suffixes: str) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix.lower() in (*_TABLE_SUFFIXES, *other_suffixes))


def _make_flat_split_error(directory: Path) -> InputError:
    tables = _list_tables(directory, ".txt") or _list_tables(directory.parent)
    return InputError(
        f"{directory} looks like a split, so it must contain a directory of images for each class"
        + (f", or be listed with labels in a table; {tables[0].name} is not such a list" if tables else "")
    )
