"""How long a guard may go on without hearing from the monitor, and what time the monitor thinks it is.

The two clocks are never assumed to agree. A welcome was signed at some moment between the sending of its hello and its
own arrival, which bounds the offset between them. A heartbeat is then taken to be as old as it could possibly be, so
one that was retained, replayed or slow to arrive buys no more time than it would have bought when it was new.
"""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Lease:
    """
    >>> lease = Lease(offset=0)
    >>> lease.welcomed(signed=5000, asked=10, now=11)
    >>> lease.beat(signed=5020, now=31), lease.heard
    (True, 30)
    >>> lease.beat(signed=5001, now=60), lease.heard
    (True, 30)
    """

    offset: float
    """The best guess at the monitor's clock less the guard's."""
    greatest_offset: float = math.inf
    heard: float = -math.inf
    """By the guard's clock, the latest moment at which it is known to have been up to date."""

    def welcomed(self, signed: float, asked: float, now: float) -> None:
        self.greatest_offset = signed - asked
        self.offset = min(max(self.offset, signed - now), self.greatest_offset)
        self.heard = max(self.heard, asked)

    def beat(self, signed: float, now: float) -> bool:
        """Returns False for a heartbeat from the future: a clock has jumped, and the offset must be measured again."""
        if signed - now > self.greatest_offset:
            return False
        self.offset = max(self.offset, signed - now)
        self.heard = max(self.heard, signed - self.greatest_offset)
        return True
