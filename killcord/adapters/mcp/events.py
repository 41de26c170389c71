"""Finding the messages in a stream of server-sent events."""

import re
from typing import Final

from killcord.adapters.mcp.messages import MAX_MESSAGE_BYTES, TOO_LARGE

_LINE_END: Final = re.compile(rb"\r\n|\r|\n")


class EventReader:
    r"""
    >>> reader = EventReader()
    >>> reader.feed(b": ping\r\n\r\nid: 7\r\ndata: [1,\r"), reader.feed(b"\ndata: 2]\r\n\r\n")
    ([], [b' [1,\n 2]'])
    """

    def __init__(self) -> None:
        self._line, self._data = bytearray(), bytearray()
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that the chunk completes."""
        *ended, rest = _LINE_END.split(chunk.removeprefix(b"\n") if self._after_return else chunk)
        self._after_return = chunk.endswith(b"\r")
        events = []
        for piece in ended:
            line, self._line = (self._line + piece).removeprefix(b"\xef\xbb\xbf"), bytearray()
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif not line and self._data:
                events.append(bytes(self._data[:-1]))
                self._data.clear()
        self._line += rest
        if len(self._line) + len(self._data) > MAX_MESSAGE_BYTES:
            raise ValueError(TOO_LARGE)
        return events
