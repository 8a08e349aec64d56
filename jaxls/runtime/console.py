"""Messages for the user."""

import sys

from tqdm import tqdm

from jaxls.runtime.distributed import run_on_primary_host


@run_on_primary_host
def log_info(message: str) -> None:
    """Prints `message` above any progress bar."""
    tqdm.write(message)
    sys.stdout.flush()
