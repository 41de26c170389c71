"""How many false alarms people will put up with, and how many there were."""

from dataclasses import dataclass
from math import sqrt
from typing import Final, NamedTuple, Self

from killcord.errors import KillcordError
from killcord.records.times import format_duration, parse_duration

DAY: Final = 86_400
WEEK: Final = 7 * DAY

_PERIODS: Final = {"hour": 3600, "day": DAY, "week": WEEK, "month": 30 * DAY, "year": 365 * DAY}
_Z_95: Final = 1.96


@dataclass(frozen=True)
class Budget:
    """
    >>> print(Budget.parse("2 / 12h"), "|", Budget.parse("1/week", fleet=True))
    2 per agent per 12 h | 1 per week for the fleet
    """

    alarms: float
    period: float
    fleet: bool = False

    @classmethod
    def parse(cls, text: str, *, fleet: bool = False) -> Self:
        alarms, _, period = (part.strip() for part in text.lower().partition("/"))
        try:
            budget = cls(float(alarms), _PERIODS.get(period) or parse_duration(period), fleet)
            if 0 < budget.alarms < 1e9 and 0 < budget.period < 1e12:
                return budget
        except ValueError:
            pass
        raise KillcordError(f"{text[:40]!r} is not a budget; write a number above 0 and a period, like 1/week or 2/12h")

    @property
    def period_name(self) -> str:
        return next((name for name, span in _PERIODS.items() if span == self.period), format_duration(self.period))

    def __str__(self) -> str:
        if self.fleet:
            return f"{self.alarms:g} per {self.period_name} for the fleet"
        return f"{self.alarms:g} per agent per {self.period_name}"


class AlarmRate(NamedTuple):
    """Alarms per period of the budget, with a 95% interval. It takes them to be independent, which flatters clumps."""

    alarms: int
    periods: float

    @property
    def rate(self) -> float:
        return self.alarms / self.periods

    @property
    def interval(self) -> tuple[float, float]:
        """Byar's approximation to the exact interval of a Poisson count.

        >>> [round(end, 1) for end in AlarmRate(10, 1).interval], round(AlarmRate(0, 1).interval[1], 1)
        ([4.8, 18.4], 3.7)
        """

        def bound(count: int, z: float) -> float:
            return count * (1 - 1 / (9 * count) + z / (3 * sqrt(count))) ** 3 / self.periods if count else 0.0

        return bound(self.alarms, -_Z_95), bound(self.alarms + 1, _Z_95)
