"""Round numbers for a chart's axes."""

from datetime import UTC, datetime
from math import ceil, floor, log10
from typing import Final

from killcord.records.times import format_duration

_DAY: Final = 86_400
_STEPS: Final = (
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)),
    *(_DAY * days for days in (1, 2, 7, 14, 28, 91, 365, 1826, 7305)),
)
_MOST_TIMES: Final = 9


def value_ticks(top: float) -> list[tuple[float, str]]:
    """
    >>> [label for _, label in value_ticks(58)], [label for _, label in value_ticks(2.6e6)]
    (['0', '20', '40'], ['0', '1M', '2M'])
    """
    unit = 10.0 ** floor(log10(top / 3.5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 3.5)
    return [(step * n, _brief(step * n)) for n in range(floor(top / step) + 1)]


def time_ticks(start: float, end: float, origin: float | None = None) -> list[tuple[float, str]]:
    """The clock in UTC, or the time since an `origin`.

    >>> [label for _, label in time_ticks(1772488800, 1772499600)]
    ['Mar 2 22:00', '22:30', '23:00', '23:30', 'Mar 3', '00:30', '01:00']
    >>> [label for _, label in time_ticks(0, 180, origin=60)][1:4]
    ['-30 s', '0', '+30 s']
    """
    step, zero = next((it for it in _STEPS if (end - start) / it <= _MOST_TIMES), _STEPS[-1]), origin or 0
    times = [zero + step * n for n in range(ceil((start - zero) / step), floor((end - zero) / step) + 1)]
    if origin is not None:
        return [(time, offset_label(time - origin)) for time in times]
    return [(time, _clock(time, step, first=time == times[0])) for time in times]


def offset_label(seconds: float) -> str:
    return f"{'+' if seconds > 0 else '-'}{format_duration(abs(seconds))}" if round(seconds, 2) else "0"


def _clock(time: float, step: int, *, first: bool) -> str:
    moment = datetime.fromtimestamp(time, UTC)
    day, clock = f"{moment:%b} {moment.day}", f"{moment:%H:%M:%S}" if step < 60 else f"{moment:%H:%M}"
    if step >= 28 * _DAY:
        return f"{moment:%Y-%m-%d}"
    return day if time % _DAY == 0 else f"{day} {clock}" if first else clock


def _brief(value: float) -> str:
    for size, letter in ((1e12, ""), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{letter}" if letter else f"{value:.2g}"
    return f"{value:g}"
