"""A copy of any Python value as JSON, taken before the tool can change it."""

import dataclasses
import enum
import math
from collections import deque
from collections.abc import Mapping
from typing import Any, Final

from pydantic import BaseModel
from pydantic_core import to_json

from killcord.records.events import MAX_NAME
from killcord.records.payloads import digest_of
from killcord.records.wire import MAX_DEPTH, MAX_PAYLOAD_BYTES

SURELY_FITS: Final = MAX_PAYLOAD_BYTES // 6
"""JSON takes at most six bytes for a character."""

_MAX_VALUES: Final = 500_000
_MAX_INTEGER_BITS: Final = 1000
_OVERHEAD: Final = 5
_FEW: Final = 32


@dataclasses.dataclass(slots=True)
class Snapshot:
    value: Any
    size: int
    """In characters, roughly."""
    whole: bool
    """False if it had too many values or levels to copy."""


def snapshot(value: Any) -> Snapshot:
    """
    >>> from pathlib import PurePosixPath
    >>> snapshot({"path": PurePosixPath("/a"), "data": b"hi", 7: {2, 1}, "rate": float("nan")}).value
    {'path': '/a', 'data': 'hi', '7': [1, 2], 'rate': 'nan'}
    """
    own = value.copy() if type(value) is dict and len(value) <= _FEW else value  # another thread may change it
    if (size := _size_if_flat(own)) is not None:
        return Snapshot(own, size, True)
    copier = _Copier()
    return Snapshot(copier.copy(value), copier.size + _OVERHEAD * copier.values, copier.whole)


def clip(value: Any) -> tuple[Any, bool]:
    """Cut the middle out of the longest strings until the value fits in an event. Says whether anything was cut."""
    if len(to_json(value)) <= MAX_PAYLOAD_BYTES:
        return value, False
    for longest in (700_000, 300_000, SURELY_FITS, 10_000, 500):
        if len(to_json(clipped := _clip_strings(value, longest))) <= MAX_PAYLOAD_BYTES:
            return clipped, True
    return _shortened(to_json(value).decode(), SURELY_FITS), True


def name_of(value: object) -> str:
    """A name that the monitor will accept, since an event that it turns away is a call that nobody watches."""
    if type(value) is str and 0 < len(value) <= MAX_NAME and value.isascii():
        return value
    return _shortened(_encodable(str(value)), MAX_NAME) or "(unnamed)"


def _size_if_flat(value: Any) -> int | None:
    """Most arguments and results are ASCII text, small numbers or a few of those by name, and need no walk."""
    if type(value) is str:
        return len(value) + _OVERHEAD if value.isascii() else None
    if type(value) is not dict or len(value) > _FEW:
        return _OVERHEAD if value is None else None
    size = _OVERHEAD
    for key, item in value.items():
        if type(item) is str and item.isascii():
            size += len(item)
        elif not (item is None or type(item) is bool or (type(item) is int and item.bit_length() < 64)):
            return None
        if type(key) is not str or not key.isascii():
            return None
        size += len(key) + 3 * _OVERHEAD
    return size


class _Copier:
    __slots__ = ("_path", "size", "values", "whole")

    def __init__(self) -> None:
        self.size = self.values = 0
        self.whole = True
        self._path: list[int] = []

    def copy(self, value: Any) -> Any:
        self.values += 1
        kind = type(value)
        if kind is str:
            value = value if value.isascii() else _encodable(value)
            self.size += len(value)
            return value
        if value is None or kind is bool or (kind is float and math.isfinite(value)):
            return value
        if kind is int and value.bit_length() <= _MAX_INTEGER_BITS:
            self.size += value.bit_length() // 16
            return value
        if id(value) in self._path:
            return "(circular)"
        if len(self._path) >= MAX_DEPTH - 1:
            self.whole = False
            return "(too deep)"
        self._path.append(id(value))
        try:
            return self._contents(value)
        except Exception:
            # Its own methods failed, or another thread changed it.
            self.whole = self.whole and not isinstance(value, dict | list)
            return f"({kind.__name__})"
        finally:
            self._path.pop()

    def _contents(self, value: Any) -> Any:
        if not isinstance(value, (dict, list, tuple)):
            value = _plainer(value)
            if not isinstance(value, (dict, list)):
                return self.copy(value)
        if self.values + len(value) > _MAX_VALUES:
            self.whole = False
            return "(too many values)"
        if isinstance(value, dict):
            return {self.copy(key if type(key) is str else str(key)): self.copy(item) for key, item in value.items()}
        return [self.copy(item) for item in value]


def _plainer(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, int):
        return int(value) if value.bit_length() <= _MAX_INTEGER_BITS else hex(value)
    if isinstance(value, BaseModel | Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, deque):
        return list(value)
    return "".join([str(value)])  # a plain str, even for a subclass


def _encodable(text: str) -> str:
    """UTF-8 has no room for the lone surrogates that file names and cut-up JSON can hold."""
    return text.encode(errors="backslashreplace").decode()


def _shortened(text: str, length: int) -> str:
    """The digest keeps apart two texts that differ only in what was cut."""
    if len(text) <= length:
        return text
    half = (length - 34) // 2
    return f"{text[:half]}…{digest_of(text)}…{text[-half:]}"


def _clip_strings(value: Any, length: int) -> Any:
    if isinstance(value, dict):
        return {key: _clip_strings(item, length) for key, item in value.items()}
    if isinstance(value, list):
        return [_clip_strings(item, length) for item in value]
    return _shortened(value, length) if isinstance(value, str) else value
