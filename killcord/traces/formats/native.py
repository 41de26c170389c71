"""killcord's own events."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from killcord.records.events import Event
from killcord.records.wire import MAX_EVENT_BYTES, BadEvent, parse_event
from killcord.traces.building import encode
from killcord.traces.shapes import Object, as_object
from killcord.traces.source import Source
from killcord.traces.spellings import FIELDS, seconds_in


def recognises(record: Object) -> bool:
    return isinstance(record.get("agent"), str) or "tool" in record or {"type", "role", "text"} <= record.keys()


def mention_other_names(record: Object, source: Source) -> None:
    """An event may have keys of its own, but a result under `output` would make every poll look like a loop."""
    meant = [f"{key} (write {FIELDS[key]})" for key in record if FIELDS.get(key, key) not in record]
    if meant:
        source.warn(f"these keys are not fields of an event, and were left out: {', '.join(meant)}")


def read(values: Iterable[Any], source: Source) -> Iterator[Event]:
    return (_event_of(record, source) for record in source.flattened(values))


def read_lines(first: bytes, source: Source) -> Iterator[Event]:
    """JSON Lines. This loop is all that a replay adds to parsing, so only a line that is turned away costs more."""
    lines = chain([first], iter(partial(source.stream.readline, MAX_EVENT_BYTES + 2), b""))
    for number, line in enumerate(lines, source.line):
        try:
            event = parse_event(line)
        except BadEvent:
            source.line = number
            yield from _read_again(line, source)
        else:
            yield event


def _read_again(line: bytes, source: Source) -> Iterator[Event]:
    if len(line) > MAX_EVENT_BYTES + 1:
        raise BadEvent(f"the line is longer than an event's limit of {MAX_EVENT_BYTES:,} bytes") from None
    source.count_if_blank(line)
    yield from read(source.values_on_line(line), source)


def _event_of(record: Any, source: Source) -> Event:
    fields = as_object(record, "an event")
    if fields.get("agent") is None:
        if source.agent is None:
            raise BadEvent("the event has no agent; add one, or name it with --agent")
        fields["agent"] = source.agent
    fields["ts"] = seconds_in(fields.get("ts"))
    for key in ("agent", "session", "parent", "id", "batch"):
        if type(fields.get(key)) is int:
            fields[key] = str(fields[key])
    return parse_event(encode(fields))
