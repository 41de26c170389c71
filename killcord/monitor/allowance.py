"""A bound on answers that cost the monitor far more than the records that ask for them."""

from collections import Counter


class Allowance:
    """So many for each name in each second of the log's time, so a backlog gets as many as it would have got live.

    It is not checkpointed, and so must never bear on a decision.

    >>> allowance = Allowance(2)
    >>> [allowance.take("billing", at) for at in (7.0, 7.1, 7.9, 8.0)]
    [True, True, False, True]
    """

    def __init__(self, per_second: int) -> None:
        self._most, self._second = per_second, 0
        self._taken: Counter[str] = Counter()

    def take(self, name: str, at: float) -> bool:
        if int(at) != self._second:
            self._second, self._taken = int(at), Counter()
        self._taken[name] += 1
        return self._taken[name] <= self._most
