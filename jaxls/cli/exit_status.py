"""Distinguishes failures that a retry may fix from invalid input. It imports only the standard library."""

import errno
import socket

from jaxls.errors import TransientError

INPUT_ERROR_STATUS = 2
TRANSIENT_ERROR_STATUS = 75  # EX_TEMPFAIL in sysexits.h

_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ESTALE,
}
_TRANSIENT_HTTP_STATUSES = (408, 429, 500, 502, 503, 504)
# The base classes of network errors in Requests, HTTPX, aiohttp and Google's clients, which need not be installed.
_NETWORK_ERROR_NAMES = {
    "ChunkedEncodingError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "RetryError",
    "Timeout",
    "TransportError",
}


def is_transient(error: BaseException) -> bool:
    """Returns whether `error`, or an error that it was raised from, is a network, server or I/O failure."""
    if isinstance(error, BrokenPipeError):  # the reader of standard output has exited
        return False
    return (
        isinstance(error, TransientError | TimeoutError | socket.gaierror)
        or (isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS)
        or any(error_type.__name__ in _NETWORK_ERROR_NAMES for error_type in type(error).__mro__)
        or _get_http_status(error) in _TRANSIENT_HTTP_STATUSES
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )


def _get_http_status(error: BaseException) -> object:
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
