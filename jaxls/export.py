"""Exports the calibrated model of a complete run, so that it runs without jaxls.

usage: python -m jaxls.export --workdir=RUN --format=safetensors|stablehlo --output=PATH
"""

from jaxls.cli.startup import prepare_process

if __name__ == "__main__":
    prepare_process()  # before the imports below, which take seconds

import dataclasses
import sys
from collections.abc import Sequence

from jaxls.cli.command import run_command
from jaxls.cli.flags import format_flags_help, is_help_request, parse_flags
from jaxls.errors import InputError
from jaxls.inference.exporter import FORMATS, export_run
from jaxls.settings import check_settings, define_setting


@dataclasses.dataclass(frozen=True)
class ExportConfig:
    """Holds the flags of this command."""

    workdir: str | None = define_setting(None, "The directory of a complete run or comparison.")
    format: str = define_setting(
        "stablehlo",
        "stablehlo is one file for jax.export, and suits every model. safetensors is a directory for timm, "
        "Transformers or PyTorch.",
        choices=tuple(FORMATS),
    )
    output: str | None = define_setting(None, "The file or directory to create. It must not exist.")


def main(arguments: Sequence[str]) -> None:
    """Exports the run that `arguments` name."""
    if is_help_request(arguments):
        print(__doc__, format_flags_help(ExportConfig), sep="\n")
        return
    config = ExportConfig(**parse_flags(arguments, ExportConfig)[0])
    if config.format == "onnx":
        raise InputError("--format=onnx is not available; convert --format=safetensors as docs/exporting.md shows")
    check_settings(config)
    if not config.workdir or not config.output:
        raise InputError("a run and an output path are required: --workdir=RUN --output=PATH")
    print(export_run(config.workdir, config.format, config.output))


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
