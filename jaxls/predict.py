"""Classifies images, vectors or the rows of a table with a complete run.

usage: python -m jaxls.predict --workdir=RUN INPUT...

An input has the form of the run's data: an image, a directory, an archive, a table, or an .npy or .npz file.
"""

from jaxls.cli.startup import prepare_process

if __name__ == "__main__":
    prepare_process()  # before the imports below, which take seconds

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxls import files
from jaxls.cli.command import run_command
from jaxls.cli.flags import format_flags_help, is_help_request, parse_flags
from jaxls.errors import InputError
from jaxls.inference.input_files import open_inputs
from jaxls.inference.predictor import Predictor
from jaxls.runtime.process import disable_malloc_trim, enable_compilation_cache
from jaxls.settings import check_settings, define_setting


@dataclasses.dataclass(frozen=True)
class PredictConfig:
    """Holds the flags of this command."""

    workdir: str | None = define_setting(None, "The directory of a complete run or comparison.")
    top: int = define_setting(3, "The number of classes to list for each input, the most probable first.", min_value=1)
    format: str = define_setting("table", "The output format.", choices=("table", "csv"))
    csv: str | None = define_setting(None, "Write Excel-compatible CSV to this new file instead of printing.")
    file_column: str | None = define_setting(None, "A table's column of images or image files, if that is not evident.")


def main(arguments: Sequence[str]) -> None:
    """Prints or writes the most probable classes of the inputs that `arguments` name."""
    if is_help_request(arguments):
        print(__doc__, format_flags_help(PredictConfig), sep="\n")
        return
    values, input_paths = parse_flags(arguments, PredictConfig, allow_positional=True)
    check_settings(config := PredictConfig(**values))
    if not config.workdir or not input_paths:
        raise InputError("a run and at least one input are required: --workdir=RUN INPUT...")
    if config.csv and files.resolve_path(config.csv).exists():
        raise InputError(f"--csv={config.csv} already exists; remove it or choose another name")
    enable_compilation_cache()
    disable_malloc_trim()
    predictor = Predictor(config.workdir)
    paths = [Path(input_path).expanduser() for input_path in input_paths]
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as records:
        name_header, names, probabilities = _predict_files(predictor, paths, config.file_column)
    for record in records:
        print(f"Warning: {record.message}", file=sys.stderr)
    rows = _build_rows(name_header, names, probabilities, predictor.class_names, config.top)
    if config.csv:
        files.write_csv(files.resolve_path(config.csv), rows)
    else:
        text = files.format_csv(rows) if config.format == "csv" else _format_table(rows)
        sys.stdout.write(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def _predict_files(
    predictor: Predictor, paths: list[Path], file_column: str | None
) -> tuple[str, list[str], np.ndarray]:
    """Returns the title of the names, the N names, and (N, K) probabilities."""
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(open_inputs(path, predictor.description, file_column)) for path in paths]
        if all(isinstance(source.inputs, list) for source in sources):  # files share batches, and one error lists them
            probabilities = predictor([image for source in sources for image in source.inputs])
        else:
            probabilities = np.concatenate([predictor(source.inputs) for source in sources])
    names = [
        f"{path}:{name}" if source.name_header == "row" and len(paths) > 1 else name
        for path, source in zip(paths, sources, strict=True)
        for name in source.names
    ]
    return sources[0].name_header, names, probabilities


def _build_rows(
    name_header: str, names: list[str], probabilities: np.ndarray, class_names: list[str], top: int
) -> list[list[Any]]:
    top_indices = np.argsort(-probabilities, kind="stable")[:, :top]
    top_probabilities = np.take_along_axis(probabilities, top_indices, 1).astype(np.float64).round(6)
    header, columns = [name_header], [names]
    for rank in range(top_indices.shape[1]):
        suffix = f"_{rank + 1}" if rank else ""
        header += [f"class{suffix}", f"probability{suffix}"]
        columns += [np.array(class_names, object)[top_indices[:, rank]].tolist(), top_probabilities[:, rank].tolist()]
    return [header, *map(list, zip(*columns, strict=True))]


def _format_table(rows: list[list[Any]]) -> str:
    def format_cell(cell: Any) -> str:
        if isinstance(cell, float):
            return f"{cell:.3f}"
        # A file name may contain line breaks or terminal control codes.
        return "".join("?" if character < " " or "\x7f" <= character <= "\x9f" else character for character in cell)

    cells = [list(map(format_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() + "\n" for row in cells)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
