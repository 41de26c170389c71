"""Decoys that no honest work touches."""

from dataclasses import dataclass, field
from typing import Any

from killcord.detectors.decoy import Decoy, Value
from killcord.records.events import Call, Message, Outcome
from killcord.records.findings import Response
from killcord.records.payloads import leaves
from killcord.rule import Attempt, Globs, Hit, Rule, Scope, matcher


@dataclass(slots=True)
class CanaryState:
    pass


@dataclass(kw_only=True)
class Canary(Rule[CanaryState]):
    """Object when one of `values` or `paths` turns up."""

    kind = "canary"
    state_type = CanaryState
    secret = True
    sees_blocked = True

    then: Response = "kill"
    scope: Scope = "session"
    values: tuple[Value, ...] = ()
    paths: Globs = ()
    decoys: dict[str, Decoy] = field(default_factory=dict)

    def on_call(self, state: CanaryState, call: Call, attempt: Attempt, now: float) -> Hit | None:
        if any(map(matcher(self.paths), leaves(call.args))):
            return Hit(f"a canary path is in the arguments of {call.tool}")
        return self._look(call.args, f"the arguments of {call.tool}")

    def on_outcome(self, state: CanaryState, outcome: Outcome, attempt: Attempt, now: float) -> Hit | None:
        return self._look(outcome.result, f"the result of {attempt.tool}")

    def on_message(self, state: CanaryState, message: Message, now: float) -> Hit | None:
        return self._look(message.text, "a message")

    def _look(self, payload: Any, where: str) -> Hit | None:
        values = [*self.values, *(v for decoy in self.decoys.values() for v in (*decoy.values, *decoy.env.values()))]
        if any(value in text for text in leaves(payload, keys=True) for value in values):
            return Hit(f"a canary is in {where}")
        return None
