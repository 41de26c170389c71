"""A ledger whose process dies at a chosen moment, with no chance to tidy up."""

import os
import signal
from typing import Any, NamedTuple

from killcord.actions.ledger import Ledger
from killcord.actions.record import ActionRecord, Proposal
from killcord.actions.states import TRANSITIONS, Signal, State


class Moment(NamedTuple):
    """Just before or after a state is first recorded. The effect runs between `in-flight` and `verifying`."""

    state: State
    recorded: bool

    def __str__(self) -> str:
        return f"{'after' if self.recorded else 'before'} recording {self.state}"


class CrashingLedger(Ledger):
    def __init__(self, address: str, crash_at: Moment | None) -> None:
        super().__init__(address)
        self._crash_at = crash_at

    def propose(self, proposal: Proposal, seconds: float, note: str = "") -> ActionRecord | None:
        record = super().propose(proposal, seconds, note)
        if proposal.parent is None:
            self._pass(Moment(State.PROPOSED, recorded=True))
        return record

    def move(self, record: ActionRecord, signal: Signal, *args: Any, **fields: Any) -> ActionRecord:
        state = TRANSITIONS[record.state, signal]
        self._pass(Moment(state, recorded=False))
        moved = super().move(record, signal, *args, **fields)
        self._pass(Moment(state, recorded=True))
        return moved

    def _pass(self, moment: Moment) -> None:
        if moment == self._crash_at:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
