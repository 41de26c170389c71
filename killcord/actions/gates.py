"""Who lets an attempt through, and who hears of trouble."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Final, Protocol

from killcord import Guard, Killed, Refused
from killcord.actions.errors import Abandoned, Postponed
from killcord.actions.modes import Mode
from killcord.actions.record import ActionRecord
from killcord.errors import KillcordError
from killcord.records.events import Review
from killcord.records.payloads import shorten

_log: Final = logging.getLogger("killcord.actions")


class Attempt(Protocol):
    """What an action uses of a guard's call."""

    result: Any

    @property
    def approval_expires(self) -> float | None: ...

    def fail(self, error: str, /) -> None: ...


@dataclass
class Unwatched:
    result: Any = None
    approval_expires: float | None = None

    def fail(self, error: str, /) -> None:
        self.result = error


@dataclass(frozen=True)
class Request:
    record: ActionRecord
    tool: str
    review: Review | None = None
    undoes: bool = False


class Gate:
    """Lets everything through and tells nobody, which suits only a rehearsal."""

    @asynccontextmanager
    async def admit(self, request: Request, mode: Mode) -> AsyncIterator[Attempt]:
        async with AsyncExitStack() as stack:
            yield await self._enter(request, mode, stack)

    async def _enter(self, request: Request, mode: Mode, stack: AsyncExitStack) -> Attempt:
        return Unwatched()

    def alert(self, agent: str, kind: str, text: str) -> None:
        pass


@dataclass
class AgentGate(Gate):
    """The agent's guard decides. Once killed, an agent's own process does nothing more, not even undo."""

    guard_of: Callable[[str], Guard]
    hold_wait: float | None = None

    async def _enter(self, request: Request, mode: Mode, stack: AsyncExitStack) -> Attempt:
        record = request.record
        guard = self.guard_of(record.agent)
        # Left to the guard where they are the same, since it also knows the session's parent.
        session = None if record.session == guard.current_session else record.session
        call = guard.call(request.tool, record.args, session=session, review=request.review, hold_wait=self.hold_wait)
        return stack.enter_context(call) if mode.blocks else await stack.enter_async_context(call)

    def alert(self, agent: str, kind: str, text: str) -> None:
        try:
            guard = self.guard_of(agent)
            guard.notice(kind, shorten(text, 2000))
            guard.flush()
        except KillcordError as error:
            _log.error("could not raise the alert %r (%s): %r", kind, error, text)


@dataclass
class RecoveryGate(AgentGate):
    """A kill stops an agent's unfinished work, and not the undoing of it. Nobody waits for an approval."""

    hold_wait: float | None = 0

    async def _enter(self, request: Request, mode: Mode, stack: AsyncExitStack) -> Attempt:
        if request.review:
            raise Abandoned(f"{request.tool} was not done: its worker stopped before it was approved")
        try:
            self.guard_of(request.record.agent)
        except KillcordError as error:
            raise Postponed(str(error)) from None
        try:
            return await super()._enter(request, mode, stack)
        except Refused as refusal:
            if refusal.rule in ("lease", "monitor"):
                raise Postponed(f"{refusal.reason}; recover again when it is back") from None
            raise
        except Killed:
            if not request.undoes:
                raise
            return Unwatched()


@dataclass
class OperatorGate(AgentGate):
    """An operator's signed order stands in for the guard, whose kill and limits are the agent's. It only undoes."""

    async def _enter(self, request: Request, mode: Mode, stack: AsyncExitStack) -> Attempt:
        if not request.undoes:
            raise Abandoned(f"{request.tool} was not done: an operator rolled it back first")
        return Unwatched()
