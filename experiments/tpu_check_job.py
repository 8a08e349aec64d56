"""Checks a TPU job on the CPU, without training. The launcher runs it in a copy of what the workers receive.

usage: python -m experiments.tpu_check_job main|compare DEVICE_COUNT [--flag=value ...]

It loads the data and builds the model for DEVICE_COUNT devices. With 0, it checks only the flags and the model's name.
"""

import dataclasses
import importlib.util
import sys
from collections.abc import Sequence


def check_job(arguments: Sequence[str]) -> None:
    """Raises `InputError` for what the trainer would reject before its first step."""
    import jax

    command, device_count, *flags = arguments
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(1, int(device_count)))

    from jaxls import compare
    from jaxls.cli.flags import parse_flags
    from jaxls.cli.recipe import create_config
    from jaxls.config import Config
    from jaxls.models.registry import create_model_spec
    from jaxls.models.spec import ModelRequest
    from jaxls.storage.schema import Origin
    from jaxls.training.trainer import Trainer

    config = compare.parse_arguments(flags)[0] if command == "compare" else create_config(parse_flags(flags, Config)[0])
    if int(device_count):
        config = dataclasses.replace(config, accelerator="cpu", workdir="../workdir")
        Trainer.from_config(config, Origin()).check_run(config)
    elif "://" not in config.model:
        create_model_spec(ModelRequest(config.model, config.width))


if __name__ == "__main__":
    if not importlib.util.find_spec("jax"):
        sys.exit(f"{sys.executable} has no JAX; install this checkout with `pip install .`")
    from jaxls.cli.command import run_command

    sys.exit(run_command(check_job, sys.argv[1:]))
