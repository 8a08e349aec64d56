"""Finds the files that the cells of a table name."""

from collections import defaultdict
from collections.abc import Sequence

from jaxls.data.classes import normalize_class_name


class FileIndex:
    """Indexes relative paths by each of their suffixes, with and without the extension."""

    def __init__(self, file_names: Sequence[str]) -> None:
        self._by_path: dict[str, list[int]] = defaultdict(list)
        self._by_suffix: dict[str, list[int]] = defaultdict(list)
        for index, file_name in enumerate(file_names):
            *parents, base_name = _split_path(file_name)
            for name in {base_name, base_name.rpartition(".")[0] or base_name}:
                self._by_suffix[name].append(index)
                for parent in reversed(parents):
                    self._by_suffix[name := f"{parent}/{name}"].append(index)
                self._by_path[name].append(index)

    def find(self, path: str) -> list[int]:
        """Returns the indices of the files whose relative path is `path`, ends with it, or is a suffix of it."""
        parts = _split_path(path)
        if matches := self._by_path.get(key := "/".join(parts)) or self._by_suffix.get(key):
            return matches
        longer_matches = (self._by_path.get("/".join(parts[start:])) for start in range(1, len(parts)))
        return next(filter(None, longer_matches), [])


def _split_path(path: str) -> list[str]:
    return [part for part in normalize_class_name(path).replace("\\", "/").split("/") if part not in ("", ".")]
