"""Tunes and tests each method, reports which to use, and trains it in best/. Run it again to resume or extend.

usage: python -m jaxls.compare --flagfile=ols.flags --methods=hard --methods=uniform,epsilon=0.1 --methods=ols --seeds=5

Here --smoothing is ignored, and --validation_fraction is 0.1 unless it is given.
"""

from jaxls.cli.startup import prepare_process

if __name__ == "__main__":
    prepare_process()  # before the imports below, which take seconds

import sys
from collections.abc import Sequence

from etils import epath

from jaxls.cli.command import run_command
from jaxls.cli.flags import format_flags_help, is_help_request, parse_flags
from jaxls.cli.recipe import create_alternative_configs, create_comparison_configs
from jaxls.comparison.flags import ComparisonConfig
from jaxls.comparison.summary import Analysis
from jaxls.comparison.sweep import run_comparison
from jaxls.config import Config
from jaxls.runtime.distributed import ClusterConfig
from jaxls.runtime.process import initialize_runtime


def parse_arguments(arguments: Sequence[str]) -> tuple[Config, ComparisonConfig]:
    return create_comparison_configs(parse_flags(arguments, ComparisonConfig, Config)[0])


def main(arguments: Sequence[str]) -> None:
    """Runs the comparison that the command-line `arguments` describe, and writes its report."""
    if is_help_request(arguments):
        print(__doc__, format_flags_help(ComparisonConfig, Config), sep="\n")
        return
    values, _ = parse_flags(arguments, ComparisonConfig, Config)
    config, comparison_config = create_comparison_configs(values)
    alternatives = create_alternative_configs(values)
    with initialize_runtime(config.compilation_cache, config.select(ClusterConfig)):
        _, text = run_comparison(config, comparison_config, _write_report, alternatives=alternatives)
    if text:
        print(text)


def _write_report(directory: epath.Path, analysis: Analysis) -> str:
    from jaxls.report.comparison import write_report  # here, so that Matplotlib does not delay the first training step

    return f"\n{write_report(directory, analysis)}\n\nThe report is {directory / 'report.html'}"


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
