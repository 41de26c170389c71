"""The threshold at which a rule raises a given number of alarms.

A rule's statistic and the ends of its episodes do not depend on its threshold. So the rule itself scores each bucket
once, and every threshold is then judged at once: an episode makes a finding if its peak is over the threshold.
"""

from collections.abc import Sequence
from math import ceil, log
from typing import Any, Final, NamedTuple

import numpy as np

from killcord.detectors.rate import RateRule
from killcord.lab.tuning.traffic import Calls, Floats, Ints

_LOWEST: Final = 1.5
_TRUSTED_COUNT: Final = 10  # below this many alarms, the tail of the peaks is a steadier guide than the peaks
_TAIL: Final = 30
_MARGIN: Final = 1.2


class Scores(NamedTuple):
    """A row for each bucket with calls, of several agents end to end."""

    agents: Ints
    starts: Floats
    statistics: Floats
    episodes: Ints
    """Buckets with the same number make one finding between them."""

    def peaks(self, before: float = np.inf) -> Floats:
        """The highest statistic of each episode, highest first."""
        kept = self.starts < before
        if not kept.any():
            return np.zeros(0)
        firsts = np.flatnonzero(np.diff(self.episodes[kept], prepend=-1))
        return np.sort(np.maximum.reduceat(self.statistics[kept], firsts))[::-1]

    def alarms(self, threshold: float) -> Ints:
        """The rows in which a finding would be made."""
        over = np.flatnonzero(self.statistics > threshold)
        return over[np.diff(self.episodes[over], prepend=-1) > 0]


def score(rule: RateRule[Any], agents: Sequence[Calls]) -> Scores:
    buckets = [calls.buckets(rule.bucket) for calls in agents]
    statistics, ongoing = [], []
    for indexes, counts in buckets:
        state = rule.new_state()
        for index, count in zip(indexes.tolist(), counts.tolist(), strict=True):
            rule.advance(state, index)
            ongoing.append(state.firing)
            state.count, state.firing = count, True
            statistics.append(rule.score(state))
    return Scores(
        np.repeat(np.arange(len(agents)), [len(indexes) for indexes, _ in buckets]),
        np.concatenate([indexes for indexes, _ in buckets]) * float(rule.bucket),
        np.array(statistics),
        np.cumsum(np.logical_not(ongoing)),
    )


def threshold_for(peaks: Floats, allowed: float, cautious: float) -> float:
    """The threshold that `allowed` peaks would pass in as much traffic again. `peaks` come highest first.

    >>> threshold_for(np.arange(100.0, 0, -1), allowed=20, cautious=7)
    81.0

    Where the traffic is too short for even one alarm, it is over every peak, and no lower than `cautious`:

    >>> threshold_for(np.array([3.0, 2.0]), allowed=0.1, cautious=7)
    7.0
    """
    peaks = peaks[peaks > 0]
    top = float(peaks[0]) if len(peaks) else 0.0
    if allowed >= _TRUSTED_COUNT:
        threshold = float(np.interp(allowed - 1, np.arange(len(peaks)), peaks, right=0)) if len(peaks) else 0.0
    elif len(peaks) > _TAIL:
        # Peaks over a high level fall off about exponentially (Pickands, 1975).
        level = float(peaks[_TAIL])
        threshold = level + (float(peaks[:_TAIL].mean()) - level) * log(_TAIL / allowed)
    else:
        threshold = max(top * _MARGIN, cautious)
    if allowed < 1:
        threshold = max(threshold, top * _MARGIN, cautious)
    return min(ceil(100 * max(threshold, _LOWEST)) / 100, 1e6)
