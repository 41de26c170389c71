"""A tool that keeps failing."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from killcord.records.events import Outcome
from killcord.records.findings import Response
from killcord.rule import Attempt, Hit, Rule, Scope


@dataclass(slots=True)
class FailuresState:
    streaks: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class Failures(Rule[FailuresState]):
    """Object when a tool has failed `times` in a row."""

    kind = "failures"
    state_type = FailuresState
    local = True

    then: Response = "open"
    scope: Scope = "session"
    times: Annotated[int, Field(ge=1, le=1000, strict=True)] = 5

    def on_outcome(self, state: FailuresState, outcome: Outcome, attempt: Attempt, now: float) -> Hit | None:
        if outcome.outcome == "ok":
            state.streaks.pop(attempt.tool, None)
        if outcome.outcome != "error":
            return None
        count = state.streaks[attempt.tool] = state.streaks.get(attempt.tool, 0) + 1
        if count < self.times:
            return None
        message = f"{attempt.tool} failed {count} times in a row"
        return Hit(message, fresh=count == self.times, paths=(attempt.tool,), blameless=True)

    def on_revive(self, state: FailuresState, *, caused: bool) -> None:
        state.streaks.clear()
