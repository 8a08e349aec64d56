"""Compares a stored run's inputs with today's."""

from jaxls.data.dataset import Dataset
from jaxls.data.legacy import compute_fingerprint
from jaxls.errors import ChangedInputsError
from jaxls.storage.workdir import Workdir

type Fingerprints = dict[str, str]  # by the words that name the input in an error


def list_changed_inputs(stored: Fingerprints, current: Fingerprints) -> list[str]:
    """An input that only one of them has is not compared."""
    return [name for name, value in current.items() if stored.get(name, value) != value]


def check_inputs(workdir: Workdir, fingerprints: Fingerprints, dataset: Dataset | None) -> None:
    """Raises `ChangedInputsError`. `dataset`, if it may have changed, serves a run of format 1."""
    description = workdir.read_description()
    changed_inputs = list_changed_inputs(description.fingerprints, fingerprints)
    if dataset and description.data_fingerprint and description.data_fingerprint != compute_fingerprint(dataset):
        changed_inputs.append("the data")
    if changed_inputs:
        raise ChangedInputsError(changed_inputs, str(workdir.path))
