"""Times the ImageNet input pipeline against PyTorch's `DataLoader` with torchvision, on the same cores.

Every case reads the same JPEG files, and delivers shuffled batches of 224 × 224 random resized crops as uint8. Flipping
and normalization are left to the accelerator in all of them. Run it under `taskset` to limit the cores.
"""

import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.harness import BenchmarkCase, BenchmarkResult, run_benchmark
from jaxls.data.batch_plan import BatchConfig, make_batch_plan
from jaxls.data.crop_stream import CropStream, select_worker_counts
from jaxls.data.encoded_images import EncodedImageStore, FileReader
from jaxls.data.image_files import iterate_images
from jaxls.data.images import read_image

_SIDE = 224
_BATCH_SIZE = 64
_GENERATED_IMAGE_COUNT = 256
_COMMON_IMAGENET_SIZES = ((500, 375), (500, 333), (375, 500), (500, 375))
_BASELINE = "DataLoader, torchvision's JPEG decoder"


def write_photos(directory: Path) -> None:
    """Writes JPEGs of ImageNet's common sizes and of about its mean file size, cut from scikit-learn's two photos."""
    rng, photos = np.random.default_rng(0), [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for index in range(_GENERATED_IMAGE_COUNT):
        path = directory / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo, (left, top) = photos[index % 2], rng.uniform(0, 50, 2)
        size = _COMMON_IMAGENET_SIZES[index // 2 % len(_COMMON_IMAGENET_SIZES)]
        photo.resize(size, Image.Resampling.LANCZOS, (left, top, *photo.size)).save(path, quality=96, subsampling=0)


def time_input_pipelines(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the throughput of each pipeline on generated photos."""
    if not quick:
        with tempfile.TemporaryDirectory() as directory:
            write_photos(Path(directory))
            yield _time_directory(Path(directory), round_count=3)


def _time_directory(directory: Path, round_count: int) -> BenchmarkResult:
    """Times one pass of each pipeline over the images in `directory`, from its first batch to its last."""
    paths, core_count = list(map(str, iterate_images(directory))), os.process_cpu_count() or 1
    shape = (len(paths), _SIDE, _SIDE, 3)
    store = EncodedImageStore(shape, lambda row: read_image(paths[row]), FileReader(paths), paths.__getitem__)
    # The images are sampled or repeated, so that a pass lasts a few seconds.
    rows = np.resize(np.random.default_rng(0).permutation(len(paths)), 16 * _BATCH_SIZE * core_count)
    plan = make_batch_plan(
        BatchConfig(_BATCH_SIZE, 1, _BATCH_SIZE, 1, None, "1"), len(rows), _SIDE, 1, small_microbatches=False
    )
    stream = CropStream(store, rows, plan, (_SIDE, _SIDE), np.arange(_BATCH_SIZE))
    pipelines = {"jaxls": lambda: stream.iterate_batches(0, range(plan.total_steps), select_worker_counts(core_count))}
    if importlib.util.find_spec("torchvision"):
        pipelines |= _build_torch_pipelines([paths[row] for row in rows], core_count)
    cases = [
        BenchmarkCase(name, lambda iterate=iterate: sum(map(len, iterate()))) for name, iterate in pipelines.items()
    ]
    baseline = _BASELINE if _BASELINE in pipelines else "jaxls"
    return run_benchmark(f"Random resized crops from JPEG files, {core_count} cores", cases, baseline, round_count)


class _TorchImages:
    """A map-style PyTorch dataset."""

    def __init__(self, paths: list[str], decode: Callable[[str], Any], transform: Callable[[Any], Any]) -> None:
        self._paths, self._decode, self._transform = paths, decode, transform

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._decode(self._paths[index]))


def _decode_with_torchvision(path: str) -> Any:
    import torchvision

    return torchvision.io.decode_image(path, mode="RGB")


def _build_torch_pipelines(paths: list[str], core_count: int) -> dict[str, Callable[[], Iterator[Any]]]:
    """The workers persist between passes, so the warm-up pass pays for starting them."""
    import torch
    from torchvision.datasets.folder import pil_loader
    from torchvision.transforms import v2

    torch.set_num_threads(1)  # for the rest of the process, so this part runs last
    crop = v2.RandomResizedCrop(_SIDE)
    datasets = {
        _BASELINE: _TorchImages(paths, _decode_with_torchvision, crop),
        "DataLoader, Pillow (ImageFolder's)": _TorchImages(paths, pil_loader, v2.Compose([crop, v2.PILToTensor()])),
    }
    worker_count = core_count if core_count > 1 else 0  # on one core, a worker process only adds overhead
    return {
        name: torch.utils.data.DataLoader(
            dataset, _BATCH_SIZE, shuffle=True, num_workers=worker_count, persistent_workers=worker_count > 0
        ).__iter__
        for name, dataset in datasets.items()
    }
