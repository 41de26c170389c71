"""All that a guard knows, kept current from the control topic. No I/O: it is given a clock, records and calls."""

import contextlib
import math
from collections.abc import Callable
from typing import Final

from pydantic import ValidationError

from killcord.guard.errors import Killed
from killcord.guard.judge import Judge, Judged, Objection
from killcord.guard.reporter import Reporter
from killcord.guard.snapshot import Snapshot
from killcord.guard.standing import Standing
from killcord.policy import Policy
from killcord.records.control import Approval, BreakerChange, ControlRecord, Kill, Revive, Verdict, Welcome
from killcord.records.events import Message, Notice, Outcome
from killcord.records.signing import Envelope

_MAX_APPROVALS: Final = 1000
_MAX_CLEARED: Final = 10_000
HALTING: Final = ("stop", "quarantine", "kill")


class Keeper:
    """`clock` never jumps and runs on through sleep. Event times are that clock plus the lease's offset."""

    def __init__(self, standing: Standing, reporter: Reporter, clock: Callable[[], float], *, fail_open: bool) -> None:
        self.agent, self.standing, self.reporter, self.clock = standing.agent, standing, reporter, clock
        self.judge = Judge(self.agent)
        self.policy = Policy()
        self.knows_policy = False
        self.fails_open = self._told_to_fail_open = fail_open
        self.born, self.started = clock(), False
        """It has been welcomed, or has found out what it can without a monitor."""
        self.remembered: Callable[[], list[Envelope]] = list
        """What an earlier guard of this agent left on disk."""
        self.must_ask = False
        """One of its rules called for a halt, so no call runs until the monitor has answered one."""
        self.verdicts: dict[str, Verdict | None] = {}
        self.approvals: dict[str, Approval] = {}
        self.in_flight: dict[str, Judged] = {}
        self.waited_out = -math.inf
        """Until when calls wait for the present silence to end."""
        self._policy_envelope: Envelope | None = None
        self._obeyed: dict[str, Kill] = {}
        self._cleared: set[str] = set()
        """Sessions under which the monitor has allowed a call since the latest stop."""

    def time(self, now: float) -> float:
        return round((now + self.standing.lease.offset) * 1e6) / 1e6  # as exact as the wire

    def in_touch(self, now: float) -> bool:
        """Whether it hears from the monitor and the monitor from it."""
        lease = self.policy.lease
        return self.knows_policy and now - self.standing.lease.heard < lease > self.reporter.outbox.waited(now)

    def line_of(self, session: str | None, parent: str | None) -> tuple[str, ...]:
        """A session and its ancestors, as far as they are known here."""
        names = [session or ""] if parent is None else [session or "", parent]
        known = (self.judge.agent.sessions.get(name) for name in names)
        return (*names, *(ancestor for it in known if it for ancestor in it.ancestors))

    def may_descend_from_stop(self, eldest: str) -> bool:
        """Whether to ask the monitor, since only it knows the ancestors that a session has in other processes."""
        standing = self.standing
        has_stops = standing.doubtful is not None or standing.control.halts.stop_count(self.agent) > 0
        return has_stops and eldest not in self._cleared and self.in_touch(self.clock())

    def check(self, sessions: tuple[str, ...]) -> None:
        if self.standing.control.halts.active and (kill := self.standing.halt_of(sessions)):
            raise Killed.by(self.agent, kill)

    def receive(self, key: bytes, value: bytes) -> None:
        if not self.verdicts and key.startswith(b"verdict/"):
            return  # for another of the agent's guards, and hundreds of them should not each check its signature
        if records := self.standing.receive(key, value, self.clock(), self.policy.lease):
            self._follow_policy()
            for record in records:
                self._learn(record)
            self._acknowledge()

    def recall(self, envelopes: list[Envelope]) -> None:
        self.standing.recall(envelopes)
        self._follow_policy()
        self._obeyed |= {kill.id: kill for kill in self.standing.kills}

    def start_alone(self) -> None:
        """Stop waiting for a log that neither answers nor fails. A kill from before the restart still holds."""
        if not self.started:
            self.recall(self.remembered())
            self.started = True

    def fork(self, reporter: Reporter) -> None:
        """Carry on in a child process. It heard nothing between the fork and its first call, so it starts again."""
        self.reporter, self.verdicts, self.in_flight = reporter, {}, {}
        self.standing.forget_monitor()
        self.born, self.started, self.waited_out = self.clock(), False, -math.inf

    def tick(self) -> None:
        now, reporter = self.clock(), self.reporter
        if reporter.outbox.waited(now) > self.policy.lease:
            return
        if hello := self.standing.hello(now, self.policy.lease, reporter.new_id):
            reporter.send_hello(hello, now)
        elif not self.standing.halt_of():
            reporter.keep_alive(now)

    def finish(self, judged: Judged, outcome: Outcome, result: Snapshot) -> None:
        now = self.clock()
        outcome.ts = self.time(now)
        outcome.result, outcome.clipped = result.value, not result.whole or None
        if outcome.outcome != "abandoned":
            self._note(self.judge.outcome(judged, outcome, outcome.ts))
        self.reporter.send_outcome(outcome, result.size, now)
        self.land(judged)

    def land(self, judged: Judged) -> None:
        self.in_flight.pop(judged.call.id or "", None)
        if self._obeyed:
            self._acknowledge()

    def say(self, event: Message | Notice) -> None:
        now = self.clock()
        event.ts = self.time(now)
        if isinstance(event, Message):
            session = self.judge.session(event.session, event.parent, event.ts)
            if self.standing.halt_of((session.name, *session.ancestors)):
                return
            self._note(self.judge.message(event, session, event.ts))
        self.reporter.send_text(event, now)

    def _note(self, objection: Objection | None) -> None:
        if objection and objection.response in HALTING:
            self.must_ask = True

    def _follow_policy(self) -> None:
        control = self.standing.control
        if control.policy is None or control.policy_envelope == self._policy_envelope:
            return
        was_optional = self.knows_policy and self.policy.identity != "required"
        self._policy_envelope, self.knows_policy = control.policy_envelope, False
        # A policy from a newer killcord cannot be applied here, and then no call is admitted.
        with contextlib.suppress(ValidationError):
            self.policy = policy = Policy.model_validate(control.policy.policy)
            self.knows_policy = True
            self.fails_open = self._told_to_fail_open or policy.on_silence == "allow" or policy.mode == "shadow"
            self.judge.use(policy)
            self.reporter.use(policy.privacy)
            if was_optional and policy.identity == "required":
                self.standing.need_welcome()

    def _learn(self, record: ControlRecord) -> None:
        if isinstance(record, Kill) and record.id in self.standing.control.halts.active:
            if record in self.standing.kills or not record.glob:
                self._obeyed[record.id] = record
                self._cleared.clear()
        elif isinstance(record, Revive) and (kill := self._obeyed.pop(record.kill, None)):
            self.judge.revived(kill)
            if kill.rule is not None and kill.session is None:
                self.reporter.epoch = max(self.reporter.epoch, kill.epoch + 1)
        elif isinstance(record, BreakerChange):
            self.judge.breaker_changed(record)
        elif isinstance(record, Verdict):
            self._answered(record)
        elif isinstance(record, Approval) and record.agent == self.agent:
            self.approvals[record.hold] = record
            if len(self.approvals) > _MAX_APPROVALS:
                del self.approvals[next(iter(self.approvals))]
        elif isinstance(record, Welcome):
            self._welcomed(record)

    def _answered(self, verdict: Verdict) -> None:
        judged = self.in_flight.get(verdict.id)
        if judged is None or self.verdicts.get(verdict.id, verdict) is not None:
            return
        self.must_ask = False
        # The order on the topic decides: a kill after the verdict finds the call in flight, and one before stops it.
        if not self.standing.halt_of((judged.session.name, *judged.session.ancestors)):
            self.verdicts[verdict.id] = verdict
        if verdict.allowed and judged.session.ancestors:
            if len(self._cleared) >= _MAX_CLEARED:
                self._cleared.clear()
            self._cleared.add(judged.session.ancestors[-1])

    def _welcomed(self, welcome: Welcome) -> None:
        # Later counts would lack the calls made since the hello, unless a revive that was missed makes those moot.
        if welcome.counts and self.knows_policy and (not self.judge.agent.calls or welcome.epoch > self.reporter.epoch):
            with contextlib.suppress(ValidationError):
                self.judge.take_counts(welcome.counts)
        self.reporter.epoch = welcome.epoch
        self.judge.breakers_are(welcome.breakers)
        self._cleared.clear()
        self.started = True

    def _acknowledge(self) -> None:
        obeyed, halt_of = self._obeyed, self.standing.halt_of
        halted = [
            it.call.tool
            for it in self.in_flight.values()
            if obeyed and halt_of((it.session.name, *it.session.ancestors))
        ]
        latest = [kill_id for kill_id, _ in zip(reversed(obeyed), range(20), strict=False)]
        whole = [kill.id for kill in self.standing.kills]
        self.reporter.acknowledge(list(dict.fromkeys([*whole, *latest]))[::-1], halted, self.clock())
