"""Downloads a file atomically and verifies its checksum."""

import sys

import platformdirs
import pooch
from etils import epath

from jaxls import files
from jaxls.errors import InputError


def download_file(url: str, sha256: str, directory: epath.Path) -> epath.Path:
    """Downloads a file, and returns its local path.

    Args:
        url: The file's URL.
        sha256: Its expected checksum, in hexadecimal.
        directory: The destination. A bucket receives a copy of the local file.
    """
    name = url.rpartition("/")[2]
    hint = f"download {url} manually to {directory / name}, or set --data_dir to a copy"
    print(f"Downloading {url} to {directory}", file=sys.stderr, flush=True)
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)
    try:
        local_directory = platformdirs.user_cache_dir("jaxls") if files.is_remote(directory) else str(directory)
        local_path = epath.Path(pooch.retrieve(url, f"sha256:{sha256}", name, local_directory, downloader=downloader))
    except PermissionError as error:
        raise InputError(f"cannot write to {directory}; choose another --data_dir") from error
    except OSError as error:
        raise InputError(f"cannot download {name} ({error.strerror or type(error).__name__}); {hint}") from error
    except ValueError as error:
        raise InputError(f"the download of {name} has the wrong checksum and was deleted; {hint}") from error
    if files.is_remote(directory):
        files.write_bytes(directory / name, local_path.read_bytes())
    return local_path
