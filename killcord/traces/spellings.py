"""The ways in which people and spreadsheets write a time, and the name of a field."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final

from killcord.records.times import LATEST, seconds_of
from killcord.records.wire import BadEvent

_OTHER_NAMES: Final = {
    "agent": ("agent_name", "agent_id"),
    "session": ("session_id", "conversation_id", "run_id"),
    "parent": (),
    "id": ("call_id", "tool_call_id"),
    "ts": ("timestamp", "time", "datetime", "start_time", "created_at"),
    "tool": ("tool_name", "function", "function_name"),
    "args": ("arguments", "input", "tool_input", "parameters"),
    "outcome": ("status",),
    "result": ("output", "tool_output"),
    **dict.fromkeys(("batch", "cost", "result_digest", "type", "role", "text"), ()),
}
FIELDS: Final = {name: field for field, others in _OTHER_NAMES.items() for name in (field, *others)}
"""The field of an event that each name stands for."""

_NUMBER: Final = re.compile(r"\d{9,19}(?:[.,]\d+)?")
_UTC: Final = re.compile(r"\s*(?:UTC|GMT|z)$")
_YEAR_LAST: Final = re.compile(r"(\d\d?)[/-](\d\d?)[/-]\d{2,4}\b")
_DAYS: Final = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d %Y", "%B %d %Y")
_CLOCKS: Final = tuple(
    clock + zone for zone in ("", "%z") for clock in ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S%p", "%I:%M%p")
)
_DAY_AND_CLOCK: Final = re.compile(r"(?:[A-Z][a-z]+day |(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?(.+?)[ T](\d\d?:.+)")
_FIX: Final = "write it like 2026-03-02T09:00:00Z"


def seconds_in(value: Any) -> float | None:
    """Seconds since 1970. A time without a zone is UTC.

    >>> {seconds_in(t) for t in ("2026-03-02 10:00+01:00", "2 Mar 2026 09:00 UTC", 1772442000000, "1772442000")}
    {1772442000.0}
    >>> seconds_in("02/03/2026 09:00")
    Traceback (most recent call last):
    killcord.records.wire.BadEvent: the time '02/03/2026 09:00' may have its day or its month first; write it like 2026-03-02T09:00:00Z
    """  # noqa: E501
    if value is None or not (text := str(value).strip()[:80]):
        return None
    moment = _moment_in(text)
    if moment is None:
        problem = "may have its day or its month first" if _YEAR_LAST.match(text) else "cannot be read"
        raise BadEvent(f"the time {text!r} {problem}; {_FIX}")
    try:
        return seconds_of(moment)
    except ValueError as error:
        raise BadEvent(str(error)) from None


def _moment_in(text: str) -> datetime | None:
    if _NUMBER.fullmatch(text):
        number, unit = float(text.replace(",", ".")), 1
        while number / unit >= LATEST:  # milliseconds, microseconds or nanoseconds
            unit *= 1000
        return datetime.fromtimestamp(number / unit, UTC)
    text = _UTC.sub("", text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    parts = _DAY_AND_CLOCK.fullmatch(" ".join(text.replace(", ", " ").split()))
    if parts and (day := _first_fit(parts[1], _DAYS)) and (clock := _first_fit(parts[2].replace(" ", ""), _CLOCKS)):
        return datetime.combine(day.date(), clock.timetz())
    return None


def _first_fit(text: str, layouts: tuple[str, ...]) -> datetime | None:
    for layout in layouts:
        with suppress(ValueError):
            return datetime.strptime(text, layout)  # noqa: DTZ007
    return None
