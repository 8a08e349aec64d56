"""Locates a pretrained model's files, on disk or on Hugging Face, and reads them."""

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jaxls.errors import InputError

WEIGHTS_NAME, CONFIG_NAME, PREPROCESSOR_CONFIG_NAME = "model.safetensors", "config.json", "preprocessor_config.json"

type Tensors = dict[str, np.ndarray]


class PixelStatistics(NamedTuple):
    """The mean and standard deviation of each RGB channel, for pixel values in [0, 1]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET_STATISTICS = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_VIT_STATISTICS = PixelStatistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))  # the defaults of Transformers for ViT


def is_local(name: str) -> bool:
    """Returns whether `name`, a value of `--model`, is the path of a weights file or of its directory."""
    is_explicit_path = os.path.isabs(name) or name.startswith(("./", "../", "~"))
    return (
        _is_weights_file(name) or (is_explicit_path and ":" not in name[2:]) or os.path.isfile(Path(name, WEIGHTS_NAME))
    )


def is_pretrained(name: str) -> bool:
    """Returns whether `name` is a local model or a Hugging Face repository."""
    return is_local(name) or ("/" in name and ":" not in name)


def find_file(name: str, file_name: str, *, download: bool) -> Path | None:
    """Returns the local path of one file of the model `name`, or `None` if it has none or that needs a `download`."""
    if is_local(name):
        path = _locate_local_file(name, file_name)
        return path if path and path.is_file() else None
    if download:
        return _download(name, file_name)
    from huggingface_hub import try_to_load_from_cache  # imported lazily, because most runs do not need it

    try:
        cached_path = try_to_load_from_cache(name, file_name)
    except ValueError:  # not the name of a repository
        return None
    return Path(cached_path) if isinstance(cached_path, str) else None


def fetch_tensors(name: str) -> Tensors:
    """Returns the tensors of the model `name`, without the key prefix of `DataParallel`."""
    if (path := find_file(name, WEIGHTS_NAME, download=True)) is None:
        reason = "no such file" if _is_weights_file(name) else f"it has no {WEIGHTS_NAME}"
        raise InputError(f"cannot read {name}: {reason}")
    try:
        tensors = safetensors.numpy.load_file(path)
    except OSError as error:
        raise InputError(f"cannot read {name} ({error})") from error
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{name} is not a valid safetensors file ({error})") from error
    return {key.removeprefix("module."): value for key, value in tensors.items()}


def read_config(name: str, *, download: bool) -> tuple[dict[str, Any], PixelStatistics]:
    """Returns the config of the model `name`, which is empty if it has none, and its pixel statistics."""

    def read_json(file_name: str) -> Any:
        path = find_file(name, file_name, download=download)
        return json.loads(path.read_bytes()) if path else {}

    try:
        config = read_json(CONFIG_NAME)
        if model_type := config.get("model_type"):
            settings = {key.removeprefix("image_"): value for key, value in read_json(PREPROCESSOR_CONFIG_NAME).items()}
        else:
            settings = config.get("pretrained_cfg", config)  # timm's older configs are flat
        if not isinstance(config.get("architecture") or model_type or "", str) or not isinstance(
            config.get("model_args", {}), dict
        ):
            raise TypeError("the architecture must be a string, and model_args an object")
        defaults = _VIT_STATISTICS if model_type == "vit" else IMAGENET_STATISTICS
        values: list[Any] = [settings.get(key, default) for key, default in defaults._asdict().items()]
        statistics = PixelStatistics(*(tuple(map(float, channel_values)) for channel_values in values))
        if len(statistics.mean) != 3 or len(statistics.std) != 3 or min(statistics.std) <= 0:
            raise ValueError("mean and std must have three channels, and std must be positive")
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read the config of {name}: {error}") from error
    return config, statistics


def _is_weights_file(name: str) -> bool:
    return name.lower().endswith(".safetensors")


def _locate_local_file(name: str, file_name: str) -> Path | None:
    """Configs apply to model.safetensors, or to the only weights file in their directory."""
    path = Path(os.path.expanduser(name))
    if not _is_weights_file(name):
        return path / file_name
    if file_name == WEIGHTS_NAME:
        return path
    config_path, is_only_file = path.with_name(CONFIG_NAME), len(list(path.parent.glob("*.safetensors"))) == 1
    has_config = is_only_file and config_path.is_file() and b'"architecture' in config_path.read_bytes()
    return path.with_name(file_name) if path.name == WEIGHTS_NAME or has_config else None


@functools.cache  # so that all stages of a comparison get the same revision, and only the first needs the network
def _download(name: str, file_name: str) -> Path | None:
    """Returns `None` if the model has no such file."""
    import huggingface_hub  # imported lazily, because most runs need no HTTP client

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(name, file_name))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # its HTTP client raises its own exception types
        raise InputError(
            f"cannot fetch {name} from Hugging Face ({type(error).__name__}); check the name, or download its "
            f"{WEIGHTS_NAME} and its .json files into one directory and pass that as --model"
        ) from error
