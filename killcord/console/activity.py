"""One agent's calls over time, from the events topic. Each look reads only what has come since the last."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import count, takewhile
from typing import Any, Final

from killcord.log.protocol import Entry, Log, Topic
from killcord.operator.lead_up import Step, events_of, note_outcome, step_key, step_of, turned_away
from killcord.records.events import Call, Event, FoldedCall, Message, Outcome

LONGEST: Final = 86_400
REACH: Final = 100_000
"""The most records of the agent's partition that one look reads."""
BARS: Final = 60
STEPS: Final = 100

_GRAIN: Final = 5
_REMEMBERED: Final = 10_000  # calls whose outcome, or second copy, may still come
_TOOLS: Final = 6
_TOOLS_PER_GRAIN: Final = 20
_ENDINGS: Final = {"error": "failed", "abandoned": "refused"}


class Activity:
    def __init__(self, log: Log, agent: str, partition: int) -> None:
        self._log, self._agent, self._partition = log, agent, partition
        self._lock = threading.Lock()
        self._next: int | None = None
        self._next_dead_letter = 0
        self._rejected: set[int | None] = set()
        self._unread_before: float | None = None
        self._tallies: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._tools: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._calls: OrderedDict[object, int | None] = OrderedDict()
        """The grain in which each was counted, until its outcome is."""
        self._steps: OrderedDict[object, Step] = OrderedDict()
        self._numbers = count()

    def look(self, *, span: int, now: float, judged: float) -> dict[str, Any]:
        """Events from `judged` on wait, since the monitor may yet turn them away as forged."""
        with self._lock:
            self._catch_up(now, judged)
            width = span // BARS
            start = (int(now // width) + 1 - BARS) * width
            bars = [dict.fromkeys(("ran", "failed", "refused", "cost"), 0.0) for _ in range(BARS)]
            tools = Counter[str]()
            for grain, tally in self._tallies.items():
                if 0 <= (bar := (grain * _GRAIN - start) // width) < BARS:
                    tools.update(self._tools[grain])
                    for name, amount in tally.items():
                        bars[bar][name] += amount
            return {
                "start": start,
                "width": width,
                "bars": bars,
                "tools": tools.most_common(_TOOLS),
                "unread_before": self._unread_before,
                "steps": [step.model_dump() for step in reversed(self._steps.values())],
            }

    def _catch_up(self, now: float, judged: float) -> None:
        if self._next is None:
            self._next = self._log.offsets(Topic.EVENTS, since=now - LONGEST)[self._partition]
        start = max(self._next, self._log.offsets(Topic.EVENTS)[self._partition] - REACH)
        self._rejected = {it for it in self._rejected | turned_away(self._dead_letters()) if it is None or it >= start}
        for ts, event in events_of(self._agent, None, self._judged(start, judged)):
            self._note(ts, event)
        for grain in [grain for grain in self._tallies if grain * _GRAIN < now - LONGEST]:
            del self._tallies[grain]
            self._tools.pop(grain, None)

    def _dead_letters(self) -> Iterator[Entry]:
        for entry in self._log.read(Topic.DEAD_LETTERS, {self._partition: self._next_dead_letter}):
            self._next_dead_letter = entry.offset + 1
            yield entry

    def _judged(self, start: int, judged: float) -> Iterator[Entry]:
        with closing(self._log.read(Topic.EVENTS, {self._partition: start})) as entries:
            for entry in takewhile(lambda it: it.ts < judged, entries):
                if start > (self._next or 0):
                    self._unread_before = entry.ts
                self._next = entry.offset + 1
                if entry.offset not in self._rejected:
                    yield entry

    def _note(self, ts: float, event: Event) -> None:
        key = step_key(event, next(self._numbers))
        if isinstance(event, Call | Message) and key not in self._calls:
            _keep(self._steps, key, step_of(ts, event), STEPS)
            _keep(self._calls, key, self._count(ts, event) if isinstance(event, Call) else None, _REMEMBERED)
        if step := self._steps.get(key):
            note_outcome(step, event)
        if isinstance(event, Outcome | FoldedCall) and event.type != "call" and (grain := self._calls.get(key)):
            self._calls[key], tally = None, self._tallies[grain]
            if isinstance(event, Outcome):
                tally["cost"] += event.cost or 0
            tally["ran"] -= 1
            tally[_ENDINGS.get(event.outcome or "", "ran")] += 1

    def _count(self, ts: float, call: Call) -> int | None:
        grain = int(ts // _GRAIN)
        tally, tools = self._tallies[grain], self._tools[grain]
        if call.tool in tools or len(tools) < _TOOLS_PER_GRAIN:
            tools[call.tool] += 1
        if call.refused:
            tally["refused"] += 1
            return None
        tally["ran"] += 1
        tally["cost"] += call.cost or 0
        return grain


def _keep(latest: OrderedDict[object, Any], key: object, value: object, most: int) -> None:
    latest[key] = value
    if len(latest) > most:
        latest.popitem(last=False)
