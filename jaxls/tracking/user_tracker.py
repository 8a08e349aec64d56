"""The tracker of `--tracker=module:factory`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxls.errors import InputError
from jaxls.tracking.tracker import EpochRecord, Tracker
from jaxls.user_code import find_function, wrap_user_errors


class UserTracker(Tracker):
    """Forwards each call to the object that `factory(workdir)` returns, if that has a method of the same name."""

    def __init__(self, factory: str, workdir: str) -> None:
        self._name, create = factory, find_function(factory)
        with wrap_user_errors(factory):
            self._tracker = create(workdir)
        if not hasattr(self._tracker, "log_metrics"):
            raise InputError(f"--tracker={factory} must return an object with a log_metrics method")

    def log_config(self, settings: Mapping[str, Any]) -> None:
        self._forward("log_config", dict(settings))

    def log_metrics(self, record: EpochRecord) -> None:
        self._forward("log_metrics", dict(record))

    def log_array(self, name: str, epoch: int, array: np.ndarray) -> None:
        self._forward("log_array", name, epoch, array)

    def log_summary(self, result: Mapping[str, Any]) -> None:
        self._forward("log_summary", dict(result))

    def close(self) -> None:
        self._forward("close")

    def _forward(self, method_name: str, *arguments: Any) -> None:
        if method := getattr(self._tracker, method_name, None):
            with wrap_user_errors(self._name):
                method(*arguments)
