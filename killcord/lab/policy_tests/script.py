"""A test's steps as events."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Final

from killcord.lab.policy_tests.suite import Step
from killcord.records.events import Event
from killcord.records.times import format_time
from killcord.records.wire import parse_event

_NAMES: Final = {"agent", "session", "parent", "batch"}


def events_of(steps: Sequence[Step], *, agent: str, start: float) -> Iterator[Event]:
    """In any text, `{n}` is the call's number among its agent's, and `{round}` that of the nearest repetition.

    >>> steps = [Step(tool="read", args={"page": "{n}"}, times=2, every=30), Step(tool="sum", after="1h")]
    >>> [(call.tool, call.args, call.ts - 1e9) for call in events_of(steps, agent="a", start=1e9)]
    [('read', {'page': '1'}, 0.0), ('read', {'page': '2'}, 30.0), ('sum', {}, 3630.0)]
    """
    now, calls = None, Counter[str]()
    for step, shared, pause in _unroll(steps, {"agent": agent, "every": 1.0, "round": 1}, None):
        now = start if now is None else now + pause
        name, fields = shared["agent"], {key: shared[key] for key in _NAMES if key in shared}
        if step.tool is None:
            role = "assistant" if step.user is None else "user"
            fields |= {"type": "message", "role": role, "text": getattr(step, role)}
        else:
            calls[name] += 1
            fields |= step.model_dump(include={"tool", "args", "result", "outcome", "cost"})
        # Through the wire format, so that a test meets the same checks and limits as a live event.
        line = json.dumps(fields | {"ts": format_time(min(now, 2**33))})
        yield parse_event(line.replace("{n}", str(calls[name])).replace("{round}", str(shared["round"])).encode())


def _unroll(
    steps: Sequence[Step], outer: dict[str, Any], after: float | None
) -> Iterator[tuple[Step, dict[str, Any], float]]:
    """Each call or message, the settings that reach it, and the pause before it. `after` is a group's own."""
    for step in steps:
        names = step.model_dump(include=_NAMES, exclude_none=True)
        after = after or step.after
        for number in range(1, step.times + 1):
            turn = number if step.times > 1 else outer["round"]
            # A group's names are numbered by its own rounds, not by those of the steps inside it.
            numbered = {key: name.replace("{round}", str(turn)) for key, name in names.items()}
            shared = outer | numbered | {"round": turn, "every": step.every or outer["every"]}
            if step.calls:
                yield from _unroll(step.calls, shared, after)
            else:
                yield step, shared, after or shared["every"]
            after = None
