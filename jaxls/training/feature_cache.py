"""Caches a frozen backbone's features on disk, by the hash of each image's pixels.

A cache file holds the features of up to `_FILE_IMAGE_COUNT` images and never changes, so processes need no lock, and an
interrupted extraction keeps its complete files.
"""

import contextlib
import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import platformdirs
import xxhash
from tqdm import tqdm

from jaxls import files
from jaxls.caches import evict_entries, get_max_cache_bytes
from jaxls.data.dataset import Split
from jaxls.models.variables import ModelVariables
from jaxls.training.network import Network

_FILE_IMAGE_COUNT = 2048
_READ_IMAGE_COUNT = 256
_ENTRY_PATTERN = r"\.?([0-9a-f]{32}-[0-9a-f]{16})\.npz(?:\.partial)?"


class FeatureCache:
    """The features that `backbone` with `variables` computes.

    Args:
        backbone: The model, its preprocessing and its precision.
        variables: Its arrays, on one device or on the host.
        data_dir: A value of `--data_dir`. If that is not local or not writable, the user's cache directory is used.
    """

    def __init__(self, backbone: Network, variables: ModelVariables, data_dir: str | None) -> None:
        self._directory, self._key = _select_directory(data_dir), _compute_key(backbone, variables)

    def get_features(self, split: Split, compute_features: Callable[[Split], np.ndarray]) -> np.ndarray:
        """Returns the (N, D) features of `split`. `compute_features` gets only the images that are not cached."""
        digests, first_ids, indices = np.unique(_hash_images(split), return_index=True, return_inverse=True)
        blocks = self._read_blocks(digests)
        is_cached = np.isin(digests, np.concatenate([digests[:0], *(block_digests for block_digests, _ in blocks)]))
        missing_ids = np.sort(first_ids[~is_cached])
        with tqdm(desc="Features", total=len(missing_ids), leave=False, disable=None, unit=" images") as progress:
            for start in range(0, len(missing_ids), _FILE_IMAGE_COUNT):
                ids = missing_ids[start : start + _FILE_IMAGE_COUNT]
                blocks.append((digests[indices[ids]], compute_features(split.select(ids))))
                self._write_block(*blocks[-1])
                progress.update(len(ids))
        features = np.empty((len(digests), blocks[0][1].shape[1]), np.float32)
        for block_digests, block_features in blocks:
            features[np.searchsorted(digests, block_digests)] = block_features
        return features[indices]

    def _read_blocks(self, digests: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the digests and features of each file's images that are among the sorted `digests`."""
        blocks = []
        for path in sorted(self._directory.glob(f"{self._key}-*.npz")):
            try:
                with path.open("rb") as file, np.load(file) as arrays:  # reading an array verifies its CRC
                    file_digests = arrays["digests"]
                    is_requested = digests.take(np.searchsorted(digests, file_digests), mode="clip") == file_digests
                    if not is_requested.any():
                        continue
                    blocks.append((file_digests[is_requested], arrays["features"][is_requested]))
            except Exception:  # the file is damaged or was evicted; NumPy and zipfile raise many exception types
                with contextlib.suppress(OSError):
                    path.unlink()
            else:
                with contextlib.suppress(OSError):
                    os.utime(path)  # for the eviction order
        return blocks

    def _write_block(self, digests: np.ndarray, features: np.ndarray) -> None:
        with contextlib.suppress(OSError):  # a run does not need the cache
            self._directory.mkdir(parents=True, exist_ok=True)
            path = self._directory / f"{self._key}-{xxhash.xxh3_64_hexdigest(digests)}.npz"
            files.write_arrays(files.resolve_path(path), {"digests": digests, "features": features})
        evict_entries(self._directory, _ENTRY_PATTERN, get_max_cache_bytes())


def _select_directory(data_dir: str | None) -> Path:
    if (name := data_dir or os.environ.get("JAXLS_DATA_DIR")) and not files.is_remote(name):
        directory = Path(name).expanduser().absolute() / "features"
        if os.access(next(path for path in (directory, *directory.parents) if path.exists()), os.W_OK):
            return directory
    return platformdirs.user_cache_path("jaxls") / "features"


def _compute_key(backbone: Network, variables: ModelVariables) -> str:
    """Hashes everything except the pixels that the features depend on. That excludes the head and augmentation."""
    settings = (
        metadata.version("jax-label-smoothing"),
        getattr(backbone.template, "architecture", None),  # what the shapes of the variables do not determine
        backbone.preprocessor.size,  # type: ignore[attr-defined]
        np.dtype(backbone.policy.dtype).name,
        backbone.parallel.devices[0].platform,
    )
    digest = xxhash.xxh3_128(repr(settings).encode())
    for path, leaf in jax.tree.leaves_with_path(variables._replace(params=variables.params | {"head": None})):
        digest.update(f"{jax.tree_util.keystr(path)} {leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf))
    return digest.hexdigest()


def _hash_images(split: Split) -> np.ndarray:
    """Returns (N,) uint64. `Split.digests` may be row indices, or the hashes of the images before resizing."""
    seed = xxhash.xxh3_64_intdigest(repr(tuple(map(int, split.input_spec.shape))).encode())
    chunks = (
        np.ascontiguousarray(split.read_inputs(slice(start, start + _READ_IMAGE_COUNT)))
        for start in range(0, split.size, _READ_IMAGE_COUNT)
    )
    return np.fromiter((xxhash.xxh3_64_intdigest(image, seed) for images in chunks for image in images), np.uint64)
