"""Long work on the loop that also judges events."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import Final, TypeVar

_Item = TypeVar("_Item")

_SHORTEST_TURN: Final = 0.001
_LONGEST_TURN: Final = 0.05


async def paced(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Give way every millisecond, so that no kill waits. On a busy loop the turns are longer, so that the work ends."""
    turn_ends = time.monotonic() + _SHORTEST_TURN
    for item in items:
        yield item
        if (paused := time.monotonic()) > turn_ends:
            await asyncio.sleep(0)
            resumed = time.monotonic()
            turn_ends = resumed + min(max(_SHORTEST_TURN, (resumed - paused) / 4), _LONGEST_TURN)
