"""Trains a classifier with label smoothing. Run the same command again to resume.

usage: python -m jaxls.main --flagfile=ols.flags [--flag=value ...]
"""

from jaxls.cli.startup import prepare_process

if __name__ == "__main__":
    prepare_process()  # before the imports below, which take seconds

import sys
from collections.abc import Sequence
from typing import Any

from jaxls.cli.command import run_command
from jaxls.cli.flags import format_flags_help, is_help_request, parse_flags
from jaxls.cli.recipe import create_config
from jaxls.config import Config
from jaxls.runtime.distributed import ClusterConfig, is_primary_host
from jaxls.runtime.process import initialize_runtime
from jaxls.training.trainer import train

_CALIBRATION_FORMAT = (
    "NLL {test_nll_scaled:.3f} and calibration error {test_ece_scaled:.1%} at temperature {temperature:.2f}"
)
_EXTRA_METRIC_FORMATS = {
    "validation_accuracy": "validation accuracy {:.2%}",
    "test_accuracy_ensemble": "accuracy of the ensemble {:.2%}",
    "test_accuracy_fgsm": "accuracy under FGSM {:.1%}",
    "test_accuracy_pgd": "accuracy under PGD {:.1%}",
    "test_human_cross_entropy": "cross-entropy to the human votes {:.3f}",
    "noise_memorised": "wrong labels memorized {:.1%}",
}


def main(arguments: Sequence[str]) -> None:
    """Trains the run that the command-line `arguments` describe, and writes its figures."""
    if is_help_request(arguments):
        print(__doc__, format_flags_help(Config), sep="\n")
        return
    config = create_config(parse_flags(arguments, Config)[0])
    with initialize_runtime(config.compilation_cache, config.select(ClusterConfig)):
        workdir = train(config)
    if is_primary_host():
        # Imported late, so that Matplotlib does not delay the first training step.
        from jaxls.report.pictures import write_run_figures

        write_run_figures(workdir)
        print(f"{_format_result(workdir.read_result())}. Results and figures are in {workdir.path}")


def _format_result(result: dict[str, Any]) -> str:
    tta_note = f" ({tta:.2%} with test-time augmentation)" if (tta := result.get("test_accuracy_tta")) else ""
    parts = [f"Test accuracy {result['test_accuracy']:.2%}{tta_note}"]
    if "temperature" in result:
        parts += [_CALIBRATION_FORMAT.format_map(result)]
    parts += [template.format(result[key]) for key, template in _EXTRA_METRIC_FORMATS.items() if key in result]
    return ", ".join(parts)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
