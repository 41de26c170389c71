"""Where each agent stands: the monitor's statuses, with kills taken from the signed records themselves."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Final, Literal

from pydantic import BaseModel, ValidationError

from killcord.log.control import HEARTBEAT_KEY, ControlState
from killcord.log.partitions import partition_of
from killcord.log.protocol import Entry, Log, Topic
from killcord.records.control import BreakerChange, Heartbeat, Hold, Kill
from killcord.records.keyring import Untrusted, parse_envelope
from killcord.records.signing import Trust
from killcord.records.status import AgentStatus
from killcord.records.times import Timestamp

GUARD_SILENCE: Final = 180
"""Guards report once a minute. One that had been silent this long before a kill is not waited for."""


class KillView(BaseModel, frozen=True):
    id: str
    agent: str
    """As the kill names it, which may be a glob."""
    level: str
    session: str | None
    rule: str | None
    by: str
    reason: str
    ts: Timestamp
    finding: str | None
    state: Literal["requested", "confirmed"]
    waiting_for: tuple[str, ...]
    """The guards that have not confirmed."""
    in_flight: tuple[str, ...]
    """The tools of calls that began before the kill and have not ended."""
    enforced: str | None


class AgentView(BaseModel, frozen=True):
    agent: str
    state: Literal["running", "quarantined", "killed"]
    kills: tuple[KillView, ...]
    stops: tuple[KillView, ...]
    breakers: tuple[BreakerChange, ...]
    holds: tuple[Hold, ...]
    seen: Timestamp | None
    calls: int
    refused: int
    findings: int
    sessions: int
    guards: int


class Overview:
    """Read once with `load`, and kept current by passing on what the control and status topics bring."""

    def __init__(self, trust: Trust, partitions: int) -> None:
        self.controls = {partition: ControlState(trust) for partition in range(partitions)}
        self.statuses: dict[str, AgentStatus] = {}
        self.positions = {topic: dict.fromkeys(self.controls, 0) for topic in (Topic.CONTROL, Topic.STATUS)}
        self._heartbeats: dict[int, bytes] = {}

    @classmethod
    def load(cls, log: Log, trust: Trust, agent: str | None = None) -> "Overview":
        count = log.partitions()
        overview = cls(trust, count)
        for topic in overview.positions:
            overview.update(topic, log.read(topic, None if agent is None else {partition_of(agent, count): 0}))
        return overview

    def update(self, topic: Topic, entries: Iterable[Entry]) -> None:
        latest = {}
        for entry in entries:
            self.positions[topic][entry.partition] = entry.offset + 1
            if topic is Topic.STATUS:
                latest[entry.key] = entry
            elif entry.key == HEARTBEAT_KEY:
                self._heartbeats[entry.partition] = entry.value
            else:
                self.controls[entry.partition].read([entry])
        for entry in latest.values():
            with suppress(ValidationError, Untrusted):
                status = AgentStatus.model_validate_json(entry.value)
                self.statuses[status.agent] = status
                for envelope in status.kills:  # in case the control topic has lost one
                    self.controls[entry.partition].admit(envelope, vouched=True)

    def heartbeat(self, partition: int) -> Heartbeat | None:
        try:
            beat = self.controls[partition].keyring.open(parse_envelope(self._heartbeats.get(partition, b"")))
        except Untrusted:
            return None
        return beat if isinstance(beat, Heartbeat) and beat.partition == partition else None

    def names(self) -> list[str]:
        """Every agent that has reported or is killed, and the glob of every kill of several."""
        killed = (kill.agent for control in self.controls.values() for kill in control.halts.active.values())
        return sorted({*self.statuses, *killed})

    def view(self, name: str) -> AgentView:
        control = self.controls[partition_of(name, len(self.controls))]
        status, now = self.statuses.get(name) or AgentStatus(agent=name), time.time()
        globs = [kill for kill in control.halts.globs() if kill.agent == name]
        kills = list({kill.id: kill for kill in (*control.halts.of_agent(name), *globs)}.values())
        levels = {kill.level for kill in kills}
        return AgentView(
            agent=name,
            state="killed" if "kill" in levels else "quarantined" if levels else "running",
            kills=[_view(kill, status, control) for kill in kills],
            stops=[_view(stop, status, control) for stop in control.halts.stops(name)],
            breakers=status.breakers,
            holds=[hold for hold in status.holds if hold.expires > now],
            seen=status.seen,
            calls=status.calls,
            refused=status.refused,
            findings=status.findings,
            sessions=status.sessions,
            guards=sum(guard.seen > now - GUARD_SILENCE for guard in status.guards),
        )


def _view(kill: Kill, status: AgentStatus, control: ControlState) -> KillView:
    guards = [guard for guard in status.guards if guard.seen > kill.ts - GUARD_SILENCE]
    waiting = [guard.id for guard in guards if kill.id not in guard.kills]
    enforcement = control.enforcement(kill, status.agent)
    ended = enforcement is not None and enforcement.action == "ended"
    return KillView(
        **kill.model_dump(include={"id", "agent", "level", "session", "rule", "by", "reason", "ts", "finding"}),
        state="confirmed" if ended or not waiting else "requested",
        waiting_for=() if ended else waiting,
        in_flight=() if ended else [tool for guard in guards for tool in guard.in_flight],
        enforced=enforcement.action if enforcement else None,
    )
