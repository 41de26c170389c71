"""Which partition an agent belongs to."""

import struct
from typing import Final

_MIX: Final = 0x5BD1E995
_WORD: Final = 0xFFFFFFFF


def partition_of(agent: str, partitions: int) -> int:
    """The partition that Kafka's Java client gives a record keyed by the agent's name: MurmurHash2, made positive.

    >>> partition_of("billing", 1)
    0
    """
    if partitions == 1:
        return 0
    data = agent.encode()
    whole = len(data) // 4 * 4
    state = 0x9747B28C ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * _MIX & _WORD
        state = (state * _MIX ^ (word ^ word >> 24) * _MIX) & _WORD
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * _MIX & _WORD
    state = (state ^ state >> 13) * _MIX & _WORD
    return ((state ^ state >> 15) & 0x7FFFFFFF) % partitions
