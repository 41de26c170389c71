"""What an error from an HTTP client means. It reads those of urllib, requests, httpx and aiohttp, and imports none."""

import errno
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, Final

from killcord.records.times import seconds_of

TRANSIENT_STATUSES: Final = frozenset({408, 429, 500, 502, 503, 504})

_MAX_CAUSES: Final = 10
_NETWORK_ERRORS: Final = {
    "builtins": {"ConnectionError", "TimeoutError"},
    "socket": {"gaierror"},
    "http": {"IncompleteRead"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},
    "httpx": {"NetworkError", "TimeoutException", "RemoteProtocolError"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
}


class HttpError(Exception):
    """A response with an error status, which the code that got it returned instead of raising."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"the target answered {status_of(response)}")
        self.response = response


def status_of(thing: object) -> int | None:
    """The HTTP status of a response, or of an error that carries one."""
    for holder in (thing, getattr(thing, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def checked(result: Any) -> Any:
    """A forgotten `raise_for_status` must not turn a refusal into a success."""
    if hasattr(result, "headers") and (status_of(result) or 0) >= HTTPStatus.BAD_REQUEST:
        raise HttpError(result)
    return result


def is_transient(error: BaseException) -> bool:
    """Whether the same request may well work later.

    >>> is_transient(ConnectionResetError()), is_transient(FileNotFoundError())
    (True, False)
    """
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error, implicit=True)):
        return False
    for cause in _causes(error):
        if (status := status_of(cause)) is not None:
            return status in TRANSIENT_STATUSES
        if any(kind.__name__ in _NETWORK_ERRORS.get(kind.__module__.split(".")[0], ()) for kind in type(cause).mro()):
            return True
    return False


def is_conflict(error: BaseException) -> bool:
    return any(status_of(cause) == HTTPStatus.PRECONDITION_FAILED for cause in _causes(error))


def was_turned_away(error: BaseException) -> bool:
    """Whether the request surely had no effect: it was refused with a 4xx, or no connection was made."""
    for cause in _causes(error):
        if (status := status_of(cause)) is not None:
            return HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR
    # Clients bury the socket's own error, which is the first OSError with a number, or a timeout.
    for cause in _causes(error, implicit=True):
        if isinstance(cause, TimeoutError) or getattr(cause, "errno", None):
            return isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) == errno.ECONNREFUSED
    return False


def retry_after(error: BaseException) -> float:
    """The seconds that the server asked for, as a number or as a date. 0 if it did not ask."""
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        text = str(headers.get("Retry-After", "")).strip()
        if text.isdecimal():
            return float(text)
        with suppress(ValueError):
            return max(0.0, seconds_of(parsedate_to_datetime(text)) - time.time())
    return 0.0


def _causes(error: BaseException, *, implicit: bool = False) -> Iterator[BaseException]:
    """The error and those that it wraps. With `implicit`, also any that was being handled when it was raised."""
    cause: object = error
    for _ in range(_MAX_CAUSES):
        if not isinstance(cause, BaseException):
            return
        yield cause
        cause = cause.__cause__ or (cause.__context__ if implicit else None) or getattr(cause, "reason", None)
