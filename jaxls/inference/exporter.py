"""Writes a stored model in an export format."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxls import files
from jaxls.errors import InputError, abbreviate_names
from jaxls.inference import export_safetensors, export_stablehlo
from jaxls.inference.stored_model import StoredModel, load_stored_model
from jaxls.kernels.backend import XLA_BACKEND
from jaxls.runtime.compute_policy import ComputePolicy

# Each returns the content of one file, or of a directory's files by name.
FORMATS: dict[str, Callable[[StoredModel], bytes | dict[str, bytes]]] = {
    "safetensors": export_safetensors.serialize_model,
    "stablehlo": export_stablehlo.serialize_model,
}
_PORTABLE_POLICY = ComputePolicy(XLA_BACKEND, jnp.float32, use_loops=False)


def export_run(workdir: str, format_name: str, output: str) -> str:
    """Writes the model of the run or comparison in `workdir` to the new path `output`, and returns a summary."""
    path = files.resolve_path(output)

    def check_output_is_new() -> None:
        if path.exists():
            raise InputError(f"--output={output} already exists; remove it or choose another name")

    check_output_is_new()
    stored = load_stored_model(workdir, _PORTABLE_POLICY)
    content = FORMATS[format_name](stored)
    check_output_is_new()  # serialization can take seconds
    contents = {path / name: value for name, value in content.items()} if isinstance(content, dict) else {path: content}
    for file_path, value in contents.items():
        file_path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(file_path, value)
    class_names = abbreviate_names(list(map(ascii, stored.description.class_names)), 200)
    return (
        f"Exported {stored.workdir.path} to {output}, at temperature {stored.temperature:.2f}. Classes: {class_names}"
    )
