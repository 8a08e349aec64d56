"""Times the feature extraction of vision transformers against timm, with random weights."""

import functools
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
import timm
import torch

from benchmarks.harness import BenchmarkCase, BenchmarkResult, run_benchmark
from jaxls.data.dataset import Split
from jaxls.data.preprocessing import ImagePreprocessor
from jaxls.evaluation.evaluator import Evaluator
from jaxls.models.layers import ComputeConfig
from jaxls.models.registry import create_model_spec
from jaxls.models.spec import ModelRequest
from jaxls.models.variables import ModelVariables
from jaxls.runtime.compute_policy import select_compute_policy
from jaxls.runtime.data_parallel import DataParallel

_PIXELS_PER_RUN = 64 * 98 * 98
_BASELINE = "timm, float32, batch 16"


def time_backbones(quick: bool) -> Iterator[BenchmarkResult]:
    """Yields the throughput of DINOv2-small at the image size of finetune.flags."""
    if not quick:
        yield _time_extraction("vit_small_patch14_dinov2", image_size=140, round_count=5)


def _time_extraction(name: str, image_size: int, round_count: int) -> BenchmarkResult:
    """Times timm's architecture `name` on the CPU, at two batch sizes and each fast precision, and jaxls's copy."""
    peer = timm.create_model(name, num_classes=0, img_size=image_size).eval()
    image_count = max(16, _PIXELS_PER_RUN // image_size**2)
    images = np.random.default_rng(0).integers(0, 256, (image_count, image_size, image_size, 3), np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        timm.models.save_for_hf(peer, directory, safe_serialization=True)
        spec = create_model_spec(ModelRequest(directory))
    policy = select_compute_policy("auto", on_cpu=True, uses_backend=spec.family.uses_backend)
    parallel = DataParallel(jax.devices("cpu")[:1], compiler_options=policy.backend.get_compiler_options())
    model = spec.build(images, 2, ComputeConfig(policy.backend, policy.dtype), 0)
    evaluator = Evaluator(model, ImagePreprocessor((image_size, image_size)), parallel, policy)
    variables = parallel.replicate(ModelVariables.from_model(model, spec.normalization))
    split = Split.from_arrays(images, np.zeros(image_count))
    peer_images = torch.tensor(spec.normalization.apply(images)).permute(0, 3, 1, 2)

    @torch.inference_mode()
    def run_peer(dtype: str, batch_size: int) -> int:
        with torch.autocast("cpu", enabled=dtype == "bfloat16"):
            return sum(len(peer(batch)) for batch in peer_images.split(batch_size))

    precision = np.dtype(policy.dtype).name
    cases = [
        BenchmarkCase(f"timm, {dtype}, batch {batch_size}", functools.partial(run_peer, dtype, batch_size))
        for dtype in sorted({"float32", precision})
        for batch_size in (4, 16)
    ]
    cases.append(BenchmarkCase(f"jaxls, {precision}", lambda: len(evaluator.compute_features(variables, split))))
    return run_benchmark(f"Features of {name} at {image_size} pixels", cases, _BASELINE, round_count)
