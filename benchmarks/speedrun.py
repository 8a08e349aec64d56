"""Trains the record CIFAR-10 speedrun recipe in PyTorch, as the peer of the end-to-end benchmark. It imports no JAX.

    python -m benchmarks.speedrun --arrays cifar10.npz

The hyperparameters are those of fulcrumresearch/cifar-10-speedrun (recipe E1), and the selective test-time
augmentation is that of hiverge/cifar10-speedrun. The file holds x_train, y_train, x_test and y_test, with uint8
(N, 32, 32, 3) images. The script prints a JSON list with one result per run.
"""

import argparse
import ctypes
import itertools
import json
import math
import platform
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_models import create_speednet_body

_ON_GPU = torch.cuda.is_available()
_DEVICE = torch.device("cuda" if _ON_GPU else "cpu")
# oneDNN also accepts bfloat16 on processors that only emulate it, where it is slower than float32.
HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
_DTYPE = torch.float16 if _ON_GPU else torch.bfloat16 if HAS_BFLOAT16 else torch.float32

_BATCH_SIZE = 1536
_EVALUATION_BATCH_SIZE = 2500 if _ON_GPU else 100  # a CPU is no faster on large batches
_WHITENING_IMAGE_COUNT = 960
_EPOCHS, _DECAY_EPOCHS, _STEM_EPOCHS = 8.875, 8.5, 0.2
_IMAGE_SIZES = (24, 28, 32)
_EPOCHS_PER_SIZE = 3
_MAX_SHIFT, _BRIGHTNESS_JITTER, _CONTRAST_JITTER = 2, 0.1399, 0.1308
_LABEL_SMOOTHING = 0.09
_MUON_LR, _MUON_MOMENTUM = 0.2255, 0.655
_BIAS_LR, _HEAD_LR, _SGD_MOMENTUM = 0.0573, 0.5415, 0.825
_MIN_LR_FACTOR = 0.05
_WEIGHT_DECAY = 1.0418e-6 * _BATCH_SIZE
_LOOKAHEAD_LEAD_STEPS, _LOOKAHEAD_PERIOD, _LOOKAHEAD_DECAY = 8, 4, 0.7
_TTA_FRACTION = 0.25


class SpeedrunModel(nn.Module):
    """The recipe's CNN. Its frozen stem whitens the 2×2 patches of (N, 3, H, W) `whitening_images`."""

    def __init__(self, whitening_images: Tensor, num_classes: int) -> None:
        super().__init__()
        self.body = create_speednet_body(nn.SiLU, momentum=0.4434, eps=1e-12)
        self.head = nn.Linear(256, num_classes, bias=False)
        self.whitening = nn.Parameter(_compute_whitening_kernel(whitening_images), requires_grad=False)
        self.stem_bias = nn.Parameter(torch.empty(24).uniform_(-(12**-0.5), 12**-0.5))
        self.head.weight.data /= self.head.weight.data.std()
        for kernel in self.get_kernels():  # the other filters keep PyTorch's uniform ±1/√fan-in initialization
            nn.init.dirac_(kernel.data[: kernel.shape[1]])

    def get_kernels(self) -> list[Tensor]:
        """Returns the (C_out, C_in, 3, 3) convolution kernels, which Muon trains."""
        return [layer.weight for layer in self.body if isinstance(layer, nn.Conv2d)]

    def forward(self, images: Tensor) -> Tensor:
        """Returns (N, num_classes) float32 logits for normalized (N, 3, H, W) `images`."""
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(_DEVICE.type, _DTYPE, enabled=torch.float32 != _DTYPE):
            features = self.body(functional.conv2d(images, self.whitening, self.stem_bias))
        return self.head(features.float()) / features.shape[1]


def _compute_whitening_kernel(images: Tensor) -> Tensor:
    patches = images.unfold(2, 2, 1).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5).reshape(-1, 12).float()
    eigenvalues, eigenvectors = torch.linalg.eigh((patches.T @ patches).cpu() / len(patches))
    filters = (eigenvectors / (eigenvalues + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
    return torch.cat([filters, -filters])


def _compute_loss(model: SpeedrunModel, images: Tensor, labels: Tensor, image_size: int) -> Tensor:
    if image_size != images.shape[-1]:
        images = functional.interpolate(images, (image_size, image_size), mode="bilinear")
    return functional.cross_entropy(model(images), labels, label_smoothing=_LABEL_SMOOTHING, reduction="sum")


def _orthogonalize(gradients: list[Tensor]) -> list[Tensor]:
    """Runs three Newton-Schulz steps on all (C_out, 9·C_in) matrices at once, zero-padded to one shape."""
    matrices = [gradient.permute(0, 2, 3, 1).flatten(1) for gradient in gradients]
    row_count, column_count = (max(matrix.shape[axis] for matrix in matrices) for axis in (0, 1))
    batch = torch.stack(
        [functional.pad(matrix, (0, column_count - matrix.shape[1], 0, row_count - len(matrix))) for matrix in matrices]
    )
    batch = (batch / (batch.norm(dim=(1, 2), keepdim=True) + 1e-5)).to(_DTYPE)
    for _ in range(3):
        gram = batch @ batch.mT
        batch = 3.4576 * batch + (2.0843 * gram @ gram - 4.7391 * gram) @ batch
    return [
        padded[: len(matrix), : matrix.shape[1]].unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        for padded, matrix in zip(batch, matrices, strict=True)
    ]


def _apply_muon(kernels: list[Tensor], gradients: list[Any], velocities: list[Tensor], schedule: Tensor) -> None:
    """`schedule` holds the learning rate, and 1 if this step renormalizes the kernels or else 0."""
    lr, renormalize = schedule
    for velocity, gradient in zip(velocities, gradients, strict=True):
        velocity.mul_(_MUON_MOMENTUM).add_(gradient)
    updates = [gradient + _MUON_MOMENTUM * velocity for gradient, velocity in zip(gradients, velocities, strict=True)]
    for kernel, update in zip(kernels, _orthogonalize(updates), strict=True):
        scale = torch.where(renormalize > 0, len(kernel) ** 0.5 / kernel.norm(), 1)
        kernel.copy_((kernel * scale - lr * update.float()) * (1 - lr * _WEIGHT_DECAY))


def _make_muon_schedule(lr_factors: list[float]) -> Tensor:
    """Returns the (steps, 2) schedule of `_apply_muon`. The renormalization period grows from 2 steps to 17."""
    rows, renormalize_step = [], 0
    for step, factor in enumerate(lr_factors, 1):
        if step - renormalize_step >= 2 + int(15 * step / len(lr_factors)):
            renormalize_step = step
        rows.append((_MUON_LR * factor, float(renormalize_step == step)))
    return torch.tensor(rows, device=_DEVICE)


def _augment_images(padded: Tensor, permutation: Tensor, flip_mask: Tensor) -> Tensor:
    """Returns shuffled, translated, flipped and color-jittered (N, H, W, 3) crops of (N, H + 4, W + 4, 3) `padded`."""
    pixel_indices = torch.arange(padded.shape[1] - 2 * _MAX_SHIFT, device=_DEVICE)
    rows, columns = torch.randint(2 * _MAX_SHIFT + 1, (2, len(permutation), 1), device=_DEVICE) + pixel_indices
    columns = torch.where(flip_mask[permutation, None], padded.shape[2] - 1 - columns, columns)
    brightness, contrast = 2 * torch.rand(2, len(permutation), 1, 1, 1, device=_DEVICE, dtype=padded.dtype) - 1
    crops = padded[permutation[:, None, None], rows[:, :, None], columns[:, None]]
    return (crops + _BRIGHTNESS_JITTER * brightness) * (1 + _CONTRAST_JITTER * contrast)


class SpeedrunTrainer:
    """The recipe's training loop. `compile_mode` is the `mode` of `torch.compile`, or None to run eagerly."""

    def __init__(self, compile_mode: str | None) -> None:
        self._compute_loss, self._apply_muon, self._augment_images = _compute_loss, _apply_muon, _augment_images
        if compile_mode:
            self._compute_loss = torch.compile(_compute_loss, mode=compile_mode, dynamic=False)
            self._apply_muon, self._augment_images = torch.compile(_apply_muon), torch.compile(_augment_images)

    def train(self, model: SpeedrunModel, images: Tensor, labels: Tensor) -> None:
        """Trains `model` in place on normalized (N, 3, H, W) `images` and (N,) `labels`."""
        steps_per_epoch = max(1, len(labels) // _BATCH_SIZE)
        total_steps, decay_steps, stem_steps = (
            math.ceil(epochs * steps_per_epoch) for epochs in (_EPOCHS, _DECAY_EPOCHS, _STEM_EPOCHS)
        )
        biases = [layer.bias for layer in model.body if isinstance(layer, nn.BatchNorm2d)]
        peak_lrs = (([model.stem_bias], _BIAS_LR), (biases, _BIAS_LR), ([model.head.weight], _HEAD_LR))
        groups = [{"params": params, "peak_lr": lr, "weight_decay": _WEIGHT_DECAY / lr} for params, lr in peak_lrs]
        sgd = torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, nesterov=True, fused=True)
        kernels = model.get_kernels()
        velocities = [torch.zeros_like(kernel) for kernel in kernels]
        lr_factors = [max(1 - step / decay_steps, _MIN_LR_FACTOR) for step in range(total_steps)]
        muon_schedule = _make_muon_schedule(lr_factors)
        weights = [value for value in model.state_dict().values() if value.is_floating_point()]
        slow_weights: list[Tensor] = []

        for step, batch in zip(range(total_steps), self._iterate_batches(images, labels), strict=False):
            # Once this bias is frozen, no gradient passes through the first convolution.
            model.stem_bias.requires_grad_(step < stem_steps)
            self._compute_loss(model, *batch).backward()
            factors = (max(0, 1 - step / stem_steps), lr_factors[step], lr_factors[step])
            for group, factor in zip(sgd.param_groups, factors, strict=True):
                group["lr"] = group["peak_lr"] * factor
            sgd.step()
            with torch.no_grad():
                self._apply_muon(kernels, [kernel.grad for kernel in kernels], velocities, muon_schedule[step].clone())
            model.zero_grad()
            lookahead_step = step + 1 - (decay_steps - _LOOKAHEAD_LEAD_STEPS)
            if lookahead_step >= 0 and lookahead_step % _LOOKAHEAD_PERIOD == 0:
                slow_weights = slow_weights or [value.clone() for value in weights]
                torch._foreach_lerp_(slow_weights, weights, 1 - _LOOKAHEAD_DECAY)
                torch._foreach_copy_(weights, slow_weights)

    def _iterate_batches(self, images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yields (images, labels, image_size). Each image's flip is sampled once and then alternates every epoch."""
        padded = functional.pad(images, (_MAX_SHIFT,) * 4, "reflect").permute(0, 2, 3, 1).contiguous()
        flip_mask = torch.rand(len(labels), device=_DEVICE) < 0.5
        batch_size = min(_BATCH_SIZE, len(labels))
        for epoch in itertools.count():
            permutation = torch.randperm(len(labels), device=_DEVICE)[: len(labels) - len(labels) % batch_size]
            augmented = self._augment_images(padded, permutation, flip_mask := ~flip_mask).permute(0, 3, 1, 2)
            for batch in zip(augmented.split(batch_size), labels[permutation].split(batch_size), strict=True):
                yield *batch, _IMAGE_SIZES[epoch // _EPOCHS_PER_SIZE]


@torch.inference_mode()
def compute_accuracies(model: SpeedrunModel, images: Tensor, labels: Tensor) -> list[float]:
    """Returns the accuracy on (N, 3, H, W) `images` and (N,) `labels`, without and with test-time augmentation.

    The augmentation sums the logits of six views, and applies only to the least confident quarter of the images.
    """

    def compute_logits(images: Tensor) -> Tensor:
        return torch.cat([model(batch) for batch in images.split(_EVALUATION_BATCH_SIZE)])

    model.eval()
    logits = compute_logits(images)
    confidences = logits.softmax(1).amax(1)
    tta_indices = confidences.topk(math.ceil(_TTA_FRACTION * len(images)), largest=False).indices
    padded = functional.pad(images[tta_indices], (1,) * 4, "reflect")
    shifted = (padded[..., :-2, :-2], padded[..., 2:, 2:])
    views = (*shifted, *(view.flip(3) for view in (images[tta_indices], *shifted)))
    tta_logits = logits.index_add(0, tta_indices, sum(map(compute_logits, views)))
    return (torch.stack([logits, tta_logits]).argmax(2) == labels).double().mean(1).tolist()


def _get_synchronized_time() -> float:
    if _ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def disable_malloc_trim() -> None:
    """Stops glibc from returning freed buffers to the kernel, which would cause page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def main() -> None:
    """Trains and evaluates `--runs` models, and prints their training times and accuracies as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arrays", required=True, metavar="FILE.npz")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", metavar="MODE", help="the mode of torch.compile; it gives no speedup on a CPU")
    parser.add_argument("--runs", type=int, default=1, help="the number of runs, each with a new initialization")
    options = parser.parse_args()
    disable_malloc_trim()
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(options.seed)

    with np.load(options.arrays) as arrays:
        x_train, y_train, x_test, y_test = (
            torch.from_numpy(arrays[name]).to(_DEVICE) for name in ("x_train", "y_train", "x_test", "y_test")
        )
    std, mean = torch.std_mean(x_train[:5000].float(), (0, 1, 2))
    x_train, x_test = (x.float().sub_(mean).div_(std).to(_DTYPE).permute(0, 3, 1, 2) for x in (x_train, x_test))

    def create_model() -> SpeedrunModel:
        model = SpeedrunModel(x_train[:_WHITENING_IMAGE_COUNT], int(y_train.max()) + 1)
        return model.to(_DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]

    trainer, model, results = SpeedrunTrainer(options.compile), create_model(), []
    for run_index in range(options.runs):
        if run_index:
            model.load_state_dict(create_model().state_dict())  # in place, since CUDA graphs capture the addresses
        start_time = _get_synchronized_time()
        trainer.train(model.train(), x_train, y_train.long())
        train_seconds = _get_synchronized_time() - start_time
        accuracy, tta_accuracy = compute_accuracies(model, x_test, y_test.long())
        results.append({"train_seconds": train_seconds, "test_accuracy": accuracy, "test_accuracy_tta": tta_accuracy})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
