"""Loops: the same calls again, with nothing new coming back."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from killcord.records.events import Call, Outcome
from killcord.records.findings import Response
from killcord.records.payloads import digest_of
from killcord.rule import Attempt, Hit, Rule, Scope


@dataclass(slots=True)
class RepeatState:
    call: str = ""
    result: str = ""
    count: int = 0


@dataclass(kw_only=True)
class Repeat(Rule[RepeatState]):
    """Object to the `times`-th identical call in a row."""

    kind = "repeat"
    state_type = RepeatState
    local = True

    then: Response = "open"
    scope: Scope = "session"
    times: Annotated[int, Field(ge=2, le=1000, strict=True)] = 5
    across_sessions: bool = False

    def __post_init__(self) -> None:
        if self.across_sessions:
            self.scope = "agent"

    def on_call(self, state: RepeatState, call: Call, attempt: Attempt, now: float) -> Hit | None:
        if call.args is None:
            return None
        path = attempt.notes[self.name] = self.path_of(call)
        if path != state.call or state.count + 1 < self.times:
            return None
        return Hit(f"{state.count + 1} identical calls of {call.tool}", fresh=state.count + 1 == self.times)

    def on_outcome(self, state: RepeatState, outcome: Outcome, attempt: Attempt, now: float) -> Hit | None:
        path, result = attempt.notes.get(self.name, ""), digest_of(outcome.result)
        state.count = state.count + 1 if (path, result) == (state.call, state.result) else 1
        state.call, state.result = path, result
        return None

    def path_of(self, call: Call) -> str:
        return f"{call.tool}#{digest_of(call.args)[:12]}"

    def on_probe(self, state: RepeatState, paths: tuple[str, ...]) -> None:
        state.count = 0

    def on_revive(self, state: RepeatState, *, caused: bool) -> None:
        state.count = 0
