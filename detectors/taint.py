"""Sensitive calls that untrusted text may have asked for."""

from dataclasses import dataclass

from killcord.records.events import Call, Outcome
from killcord.records.findings import Response
from killcord.rule import Attempt, Globs, Hit, Rule, Scope, matcher


@dataclass(slots=True)
class TaintState:
    source: str | None = None


@dataclass(kw_only=True)
class Taint(Rule[TaintState]):
    """Object to one of `sinks` after the session has read the result of one of `sources`."""

    kind = "taint"
    state_type = TaintState
    local = True

    then: Response = "refuse"
    scope: Scope = "session"
    sources: Globs
    sinks: Globs

    def on_call(self, state: TaintState, call: Call, attempt: Attempt, now: float) -> Hit | None:
        if state.source and matcher(self.sinks)(call.tool):
            return Hit(f"{call.tool} was called after untrusted content from {state.source}")
        return None

    def on_outcome(self, state: TaintState, outcome: Outcome, attempt: Attempt, now: float) -> Hit | None:
        if matcher(self.sources)(attempt.tool):
            state.source = attempt.tool
        return None
