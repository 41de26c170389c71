"""Keeping one sender from filling the log faster than the monitor judges it.

The sender is made to wait, and nothing is dropped: a flood and an honest backlog look the same from here.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Final

from killcord.log.protocol import LogUnavailable

DEFAULT_RATE: Final = 2000
"""Events a second, for each agent."""

_BURST: Final = 2  # seconds' worth that go through without a wait
_LONGEST_WAIT: Final = 5
_BYTES_PER_EVENT: Final = 1000
_FEW_SENDERS: Final = 1024


class Pacing:
    """The generic cell rate algorithm. A long event counts once for each kilobyte.

    >>> pacing = Pacing(rate=100)
    >>> [pacing.delay("flood", [b"{}"] * 200, now=0) for _ in range(4)], pacing.delay("quiet", [b"{}"], now=0)
    ([0.0, 0.0, 2.0, 4.0], 0.0)
    """

    def __init__(self, rate: int = DEFAULT_RATE) -> None:
        self._rate = rate
        self._paid_up_at: dict[str, float] = {}
        self._room = _FEW_SENDERS

    async def wait(self, sender: str, events: Sequence[bytes]) -> None:
        delay = 1.0  # a refusal is slow too, or a sender that tries again at once would keep the server busy
        try:
            delay = self.delay(sender, events, time.monotonic())
        finally:
            await asyncio.sleep(delay)

    def delay(self, sender: str, events: Sequence[bytes], now: float) -> float:
        """How long these must wait. Raises if that is too long to hold a request."""
        paid_up_at = max(now, self._paid_up_at.get(sender, now))
        wait = max(0.0, paid_up_at - now - _BURST)
        if wait > _LONGEST_WAIT:
            raise LogUnavailable(
                f"{sender or 'this sender'} is over {self._rate:,} events a second; slow down, or raise --max-rate"
            )
        weight = sum(max(1, len(event) / _BYTES_PER_EVENT) for event in events)
        self._paid_up_at[sender] = paid_up_at + weight / self._rate
        if len(self._paid_up_at) > self._room:
            self._paid_up_at = {name: at for name, at in self._paid_up_at.items() if at > now}
            self._room = max(_FEW_SENDERS, 2 * len(self._paid_up_at))
        return wait
