"""A cap on sub-agents."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from killcord.records.events import Call
from killcord.records.findings import Response
from killcord.rule import Attempt, Hit, Rule


@dataclass(slots=True)
class SpawnState:
    pass


@dataclass(kw_only=True)
class Spawn(Rule[SpawnState]):
    """Object to the calls of a sub-agent that has more than `depth` ancestors."""

    kind = "spawn"
    state_type = SpawnState
    local = True

    then: Response = "stop"
    depth: Annotated[int, Field(ge=0, le=1000, strict=True)] = 3

    def on_call(self, state: SpawnState, call: Call, attempt: Attempt, now: float) -> Hit | None:
        if attempt.depth <= self.depth:
            return None
        return Hit(f"a sub-agent is {attempt.depth} deep, and the limit is {self.depth}", fresh=attempt.first)
