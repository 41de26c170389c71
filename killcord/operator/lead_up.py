"""What an agent did just before a finding, from the events topic."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any, Final, Literal

from pydantic import BaseModel, ValidationError

from killcord.log.partitions import partition_of
from killcord.log.protocol import Entry, Log, Topic
from killcord.records.events import Call, Event, FoldedCall, Message, Outcome
from killcord.records.findings import Finding
from killcord.records.payloads import shorten
from killcord.records.status import DeadLetter
from killcord.records.times import Timestamp
from killcord.records.wire import BadEvent, parse_event

_REACHES: Final = (2_000, 20_000, 200_000)  # records of the partition, tried in turn until there are enough steps
_SHOWN: Final = 2000
_AFTERWARDS: Final = 5  # the log's clock and the monitor's may differ
_ROUNDING: Final = 1e-6


class Step(BaseModel):
    """A call with its outcome, or a message. Long text is cut short."""

    ts: Timestamp
    type: Literal["call", "message"]
    session: str | None
    id: str | None
    name: str
    """The tool, or the message's role."""
    text: str
    """The arguments as JSON, or the message."""
    outcome: str | None = None
    result: str | None = None
    concerned: bool = False
    """It is the call that the finding is about."""


def lead_up(log: Log, finding: Finding, *, session: str | None, published: float | None, count: int) -> list[Step]:
    """The last `count` steps of the finding's agent, in one session or in all."""
    if count <= 0 or published is None:
        return []
    partition = partition_of(finding.agent, log.partitions())
    end = log.offsets(Topic.EVENTS, since=published + _AFTERWARDS)[partition]
    rejected, steps = turned_away(log.read(Topic.DEAD_LETTERS, {partition: 0})), []
    for reach in _REACHES:
        with closing(log.read(Topic.EVENTS, {partition: max(0, end - reach)})) as entries:
            judged = (it for it in takewhile(lambda it: it.offset < end, entries) if it.offset not in rejected)
            steps = _steps(events_of(finding.agent, session, judged), finding, count)
        if len(steps) == count or reach >= end:
            break
    return steps


def turned_away(dead_letters: Iterable[Entry]) -> set[int | None]:
    """The offsets of rejected events. One that lacked the agent's credential would put words in its mouth."""
    offsets = set()
    for entry in dead_letters:
        with suppress(ValidationError):
            offsets.add(DeadLetter.model_validate_json(entry.value).offset)
    return offsets


def events_of(agent: str, session: str | None, entries: Iterable[Entry]) -> Iterator[tuple[float, Event]]:
    key = agent.encode()
    for entry in entries:
        if entry.key in (key, b""):
            with suppress(BadEvent):
                event = parse_event(entry.value)
                if event.agent == agent and session in (None, event.session):
                    yield min(event.ts or entry.ts, entry.ts), event


def _steps(events: Iterator[tuple[float, Event]], finding: Finding, count: int) -> list[Step]:
    steps: dict[object, Step] = {}
    reached = False
    for number, (ts, event) in enumerate(events):
        key = step_key(event, number)
        step = steps.get(key)
        if isinstance(event, Call | Message) and step is None:
            if reached or ts > (finding.ts or ts) + _ROUNDING:
                continue
            step = steps[key] = step_of(ts, event)
            step.concerned = event.id is not None and (event.session or None, event.id) == (
                finding.session,
                finding.call_id,
            )
            reached = step.concerned and ts >= (finding.ts or ts) - _ROUNDING
            if len(steps) > count:
                del steps[next(iter(steps))]
        if step:
            note_outcome(step, event)
    return list(steps.values())


def step_key(event: Event, number: int) -> object:
    """The same for a call, its outcome, and a copy of either that was sent twice. `number` is the event's alone."""
    return event.session, event.id or (event.guard and (event.guard, event.seq)) or number


def note_outcome(step: Step, event: Event) -> None:
    if isinstance(event, Outcome | FoldedCall) and (event.outcome or event.result is not None):
        step.outcome, step.result = event.outcome, None if event.result is None else _text(event.result)


def step_of(ts: float, event: Call | Message) -> Step:
    common: dict[str, Any] = {"ts": ts, "session": event.session, "id": event.id}
    if isinstance(event, Message):
        return Step(type="message", name=event.role, text=_text(event.text), **common)
    outcome = f"refused by {event.refused}" if event.refused else None
    return Step(type="call", name=event.tool, text=_text(event.args), outcome=outcome, **common)


def _text(value: Any) -> str:
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _SHOWN)
