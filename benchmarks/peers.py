"""Re-exports the builders of the PyTorch cases. If PyTorch is not installed, each returns an empty list."""

import importlib.util

__all__ = [
    "HAS_PYTORCH",
    "build_compiled_train_cases",
    "build_cross_entropy_cases",
    "build_eval_cases",
    "build_looped_ols_cases",
    "build_train_cases",
]

HAS_PYTORCH = importlib.util.find_spec("torch") is not None

if HAS_PYTORCH:
    from benchmarks.torch_peers import (
        build_compiled_train_cases,
        build_cross_entropy_cases,
        build_eval_cases,
        build_looped_ols_cases,
        build_train_cases,
    )
else:
    build_compiled_train_cases = build_train_cases = build_eval_cases = lambda *arguments: []
    build_cross_entropy_cases = build_looped_ols_cases = lambda *arguments: []
