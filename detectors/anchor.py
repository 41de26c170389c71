"""Learning, once, what rate is normal for an agent."""

from dataclasses import dataclass
from math import sqrt
from typing import Final

from killcord.detectors.rate import CHANCE

_STRETCHES: Final = 8  # a day's rhythm is followed over three hours
_LEAST_ACTIVE: Final = 1 / 12
_OUTLIER: Final = 2.5
_PEAK_LUCK: Final = 0.3  # in spreads: how far the busiest stretch of level traffic stands out by chance
_MOST_CORRELATION: Final = 0.8


def widened(variance: float, covariance: float) -> float:
    """The spread that governs a long sum of values, each correlated with the last, as in an AR(1) process.

    >>> widened(variance=1, covariance=0), round(widened(variance=1, covariance=0.6), 2)
    (1.0, 2.0)
    """
    correlation = min(max(covariance / variance, 0.0), _MOST_CORRELATION) if variance else 0.0
    return sqrt(variance * (1 + correlation) / (1 - correlation))


@dataclass(slots=True)
class Survey:
    """The anchor is the mean root, or that of the busiest stretch if the day has a rhythm. Empty buckets are left out.

    >>> survey = Survey()
    >>> for count in [4] * 144 + [16] * 144:
    ...     survey.add(count, idle=0, length=288)
    >>> survey.is_complete(288), round(survey.mean, 1), round(survey.anchor, 1)
    (True, 3.0, 3.6)
    """

    elapsed: int = 0
    seen: int = 0
    mean: float = 0.0
    recent: float = 0.0
    peak: float = 0.0
    last: float = 0.0
    squares: float = 0.0
    products: float = 0.0
    """The sums of each surprise times itself, and times the `last`. A surprise is a root less the `recent` mean."""

    def add(self, count: int, idle: int, length: float) -> None:
        """Take in a bucket and the empty ones after it. `length` is that of the whole survey, in buckets."""
        self.elapsed += 1 + idle
        if not count:
            return
        self.seen += 1
        root, stretch = sqrt(count), max(1.0, length / _STRETCHES)
        surprise = root - self.recent if self.seen > 1 else 0.0
        if self.seen > length * _LEAST_ACTIVE / 2:
            most = _OUTLIER * max(CHANCE, sqrt(self.squares / self.seen))
            surprise = min(max(surprise, -most), most)
        self.squares += surprise * surprise
        self.products += surprise * self.last
        self.last = surprise
        self.mean += (root - self.mean) / self.seen
        self.recent += (root - self.recent) / min(self.seen, stretch)
        self.peak = max(self.peak, self.recent) if self.seen > stretch else self.recent

    def is_complete(self, length: float) -> bool:
        return self.elapsed >= length and self.seen >= length * _LEAST_ACTIVE

    @property
    def spread(self) -> float:
        seen = max(self.seen, 1)
        return max(CHANCE, widened(self.squares / seen, self.products / seen)) * (1 + 2 / seen)

    @property
    def anchor(self) -> float:
        return max(self.mean, self.peak - _PEAK_LUCK * self.spread)
