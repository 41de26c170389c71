"""What the monitor publishes about each agent, and about the events that it turned away."""

from typing import Final, Literal

from pydantic import BaseModel

from killcord.records.control import BreakerChange, Hold
from killcord.records.signing import Envelope
from killcord.records.times import Timestamp

LISTED_CONFIRMATIONS: Final = 5


class GuardStatus(BaseModel, frozen=True):
    id: str
    seen: Timestamp
    kills: tuple[str, ...] = ()
    """The latest kills that it has confirmed."""
    in_flight: tuple[str, ...] = ()


class AgentStatus(BaseModel, frozen=True):
    v: Literal[1] = 1
    agent: str
    seen: Timestamp | None = None
    calls: int = 0
    refused: int = 0
    findings: int = 0
    sessions: int = 0
    kills: tuple[Envelope, ...] = ()
    breakers: tuple[BreakerChange, ...] = ()
    holds: tuple[Hold, ...] = ()
    guards: tuple[GuardStatus, ...] = ()


class DeadLetter(BaseModel, frozen=True):
    v: Literal[1] = 1
    reason: str
    partition: int | None = None
    offset: int | None = None
    """Where the whole record is on the events topic, if it got that far."""
    start: str
    """The record's first 100 kB."""

    @classmethod
    def of(cls, raw: bytes, reason: str, partition: int | None = None, offset: int | None = None) -> "DeadLetter":
        return cls(reason=reason, partition=partition, offset=offset, start=raw[:100_000].decode(errors="replace"))
