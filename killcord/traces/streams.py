"""A trace's bytes, unpacked if they are gzip."""

import gzip
import io
import zlib
from collections.abc import Callable
from typing import Any, Final

from killcord.records.wire import BadEvent

MAX_RATIO: Final = 250
"""How much gzip may expand. Real traces reach about 20 times, and a bomb 1,000."""

_ALWAYS_UNPACKED: Final = 8_000_000
_BUFFER: Final = 1 << 16


def unpacked(file: io.BufferedIOBase, on_read: Callable[[int], None], warn: Callable[[str], None]) -> io.BufferedReader:
    """`on_read` is told the size of each piece that is taken from the file."""
    counted = _Counted(file, on_read)
    stream: io.BufferedReader = io.BufferedReader(counted, _BUFFER)
    return io.BufferedReader(_Gunzip(stream, counted, warn), _BUFFER) if stream.peek(1)[:1] == b"\x1f" else stream


class _Counted(io.RawIOBase):
    def __init__(self, file: io.BufferedIOBase, on_read: Callable[[int], None]) -> None:
        self._file, self._on_read = file, on_read
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto1(buffer)
        self.size += size
        self._on_read(size)
        return size


class _Gunzip(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, packed: _Counted, warn: Callable[[str], None]) -> None:
        self._file, self._packed, self._warn = gzip.GzipFile(fileobj=stream), packed, warn
        self._size = 0
        self._cut_short = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._cut_short:
            return 0
        try:
            size = self._file.readinto1(buffer)
        except EOFError:
            self._cut_short = True
            self._warn("the gzip data is cut short, so only its beginning was read")
            return 0
        except (gzip.BadGzipFile, zlib.error) as error:
            raise BadEvent(f"the gzip data is damaged: {error}") from None
        self._size += size
        if self._size > max(_ALWAYS_UNPACKED, MAX_RATIO * self._packed.size):
            raise BadEvent(f"it unpacks to over {MAX_RATIO} times its size; if you trust it, pipe it in through gunzip")
        return size
