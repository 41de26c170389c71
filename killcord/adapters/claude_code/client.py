"""Requests to `killcord serve`."""

import http.client
import json
import os
from contextlib import closing
from typing import Any, Final
from urllib.parse import urlsplit

TIMEOUT: Final = 40

_ANSWERED: Final = (200, 409, 423)
_MAX_ANSWER: Final = 100_000


class Unanswered(Exception):
    """Its text is for the person at the keyboard."""


class NothingListens(Unanswered):
    """The request was not sent, so it is safe to send again."""


def connect(url: str, timeout: float = TIMEOUT) -> http.client.HTTPConnection:
    address = urlsplit(url)
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    connection = kind(address.hostname or "", address.port, timeout=timeout)
    try:
        connection.connect()
    except ConnectionRefusedError:
        raise NothingListens(f"no monitor runs at {url}") from None
    except OSError as error:
        raise Unanswered(f"cannot reach the monitor at {url} ({error.strerror or error})") from None
    return connection


def post(url: str, path: str, body: dict[str, Any], timeout: float = TIMEOUT) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    if credential := os.environ.get("KILLCORD_CREDENTIAL"):
        headers["Authorization"] = f"Bearer {credential.strip()}"
    with closing(connect(url, timeout)) as connection:
        try:
            connection.request("POST", urlsplit(url).path.rstrip("/") + path, json.dumps(body).encode(), headers)
            response = connection.getresponse()
            text = response.read(_MAX_ANSWER).decode(errors="replace")
            if response.status == 204:
                return {}
            if response.status in _ANSWERED:
                return dict(json.loads(text))
        except (OSError, http.client.HTTPException, ValueError, TypeError) as error:
            raise Unanswered(f"no answer from a killcord monitor at {url} ({error})") from None
    raise Unanswered(f"the monitor at {url} answered {response.status}: {text[:300]}")
