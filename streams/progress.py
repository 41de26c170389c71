"""Up to what time a partition has been judged."""

from collections import deque
from typing import Final

_MAX_MARKS: Final = 600


class Progress:
    """Each mark says where the partition ended at some time. Once that offset is reached, so is that time.

    This needs no event to arrive, never waits for a busy partition to fall quiet, and reads one clock only.

    >>> progress = Progress()
    >>> progress.mark(100.0, end=50); progress.mark(101.0, end=80); progress.mark(102.0, end=120)
    >>> [progress.reach(position) for position in (49, 90, 90, 120)]
    [None, 101.0, None, 102.0]
    """

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque(maxlen=_MAX_MARKS)

    def mark(self, asked_at: float, *, end: int) -> None:
        """`asked_at` is from before the broker was asked for `end`."""
        self._marks.append((asked_at, end))

    def reach(self, position: int) -> float | None:
        """The latest time that is newly accounted for, now that all before `position` has been judged."""
        reached = None
        while self._marks and self._marks[0][1] <= position:
            reached = self._marks.popleft()[0]
        return reached
