"""Builds the PyTorch cases of `benchmarks.linear_losses`."""

import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.harness import BenchmarkCase
from benchmarks.torch_peers import DEVICE, build_case


def build_cases(
    hidden: np.ndarray, kernel: np.ndarray, labels: np.ndarray, dtype: str, compiled: bool
) -> list[BenchmarkCase]:
    """Returns the eager case, Liger's if it is installed and there is a GPU, and the compiled case if `compiled`.

    With label smoothing, `functional.linear_cross_entropy` does not chunk, and so equals the eager case.
    """
    inputs = [
        torch.tensor(values, dtype=getattr(torch, dtype), device=DEVICE).contiguous().requires_grad_()
        for values in (hidden, kernel.T)
    ]
    device_labels = torch.tensor(labels, device=DEVICE)
    call_count = 4 if DEVICE.type == "cuda" else 1

    def compute_loss(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(functional.linear(hidden, weight).float(), device_labels, label_smoothing=0.1)

    def run(loss_fn: Callable[..., torch.Tensor]) -> None:
        for _ in range(call_count):
            torch.autograd.grad(loss_fn(*inputs), inputs)

    loss_fns = {"PyTorch": compute_loss}
    if DEVICE.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger_loss = LigerFusedLinearCrossEntropyLoss(label_smoothing=0.1)
        loss_fns["Liger"] = lambda hidden, weight: liger_loss(weight, hidden, device_labels)
    if compiled:
        loss_fns["PyTorch, compiled"] = torch.compile(compute_loss)
    return [
        build_case(name, functools.partial(run, loss_fn), call_count * len(labels))
        for name, loss_fn in loss_fns.items()
    ]
