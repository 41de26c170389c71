"""As much of DNS (RFC 1035, section 4.1) as lets a quarantined agent get as far as sending its request."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Final, Self

_HEADER: Final = struct.Struct("!6H")
_IS_RESPONSE_OR_NOT_A_QUERY: Final = 0xF800
_PLAIN_ANSWER: Final = 0x8180
_INTERNET_ADDRESS: Final = b"\0\1\0\1"
_SAME_NAME: Final = b"\xc0\x0c"
_MAX_NAME: Final = 255
_MAX_LABEL: Final = 63


@dataclass(frozen=True)
class Question:
    r"""
    >>> question = Question.parse(b"\0\7\1\0\0\1\0\0\0\0\0\0\3api\7example\0\0\1\0\1")
    >>> question.name, list(question.answer([IPv4Address("192.0.2.1")])[-4:])
    ('api.example', [192, 0, 2, 1])
    """

    id: int
    name: str
    section: bytes

    @classmethod
    def parse(cls, datagram: bytes) -> Self | None:
        if len(datagram) < _HEADER.size:
            return None
        query, flags, questions, *_ = _HEADER.unpack_from(datagram)
        section, labels, at = datagram[_HEADER.size :], [], 0
        while at < min(len(section), _MAX_NAME) and 0 < section[at] <= _MAX_LABEL:
            labels.append(section[at + 1 : at + 1 + section[at]])
            at += 1 + section[at]
        if flags & _IS_RESPONSE_OR_NOT_A_QUERY or questions != 1 or len(section) < at + 5 or section[at]:
            return None
        return cls(query, b".".join(labels).decode("ascii", "backslashreplace"), section[: at + 5])

    def answer(self, addresses: Iterable[IPv4Address]) -> bytes:
        """Nothing may be cached, or it would outlast the quarantine. Only a question for IPv4 addresses gets any."""
        given = list(addresses) if self.section.endswith(_INTERNET_ADDRESS) else []
        records = (_SAME_NAME + _INTERNET_ADDRESS + struct.pack("!IH", 0, 4) + address.packed for address in given)
        return _HEADER.pack(self.id, _PLAIN_ANSWER, 1, len(given), 0, 0) + self.section + b"".join(records)
