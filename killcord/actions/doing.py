"""From a proposal to a verified effect, at most once."""

import random
import time
from typing import Any, Final

from killcord import Killed
from killcord.actions import faults, updates
from killcord.actions.asking import Answer, ask
from killcord.actions.declaration import Found
from killcord.actions.errors import ApprovalExpired, CannotMerge, LedgerError, PreconditionFailed
from killcord.actions.gates import Attempt
from killcord.actions.job import Failure, Job, describe
from killcord.actions.record import as_stored, result_as_stored
from killcord.actions.states import Signal, State
from killcord.records.times import format_time

FIRST_CONFLICT_WAIT: Final = 0.02
MAX_CONFLICT_WAIT: Final = 1.0

_UNDECIDED: Final = (State.PROPOSED, State.APPROVED, State.IN_FLIGHT)


class Doing:
    """Attempts the effect until it is known to have happened, or is given up.

    The rule that makes it once: the way from in-flight back to approved, and so to another attempt, is open only when
    the target turned the request away or says that nothing happened.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.action = job, job.action
        self._error: Exception | None = None
        """What the request that is in flight came back with, if this worker sent it."""
        self._conflicts = 0

    async def run(self) -> None:
        try:
            await self.action.retry.run(self.job.place.mode, self._attempt_until_no_conflict)
        except LedgerError:
            raise
        except (Exception, Killed) as failure:
            await self._give_up(failure)

    async def _attempt_until_no_conflict(self) -> None:
        job = self.job
        while job.record.state in _UNDECIDED:
            if job.record.state is State.IN_FLIGHT:
                await self._find_out()
            elif self._conflicts >= self.action.max_conflicts:
                await job.pause("update-conflict", f"another writer got in first {self._conflicts} times in a row")
            else:
                if self._conflicts:
                    longest = min(MAX_CONFLICT_WAIT, FIRST_CONFLICT_WAIT * 2 ** min(self._conflicts - 1, 10))
                    await job.place.mode.sleep(random.uniform(0, longest))
                await self._attempt()

    async def _attempt(self) -> None:
        job = self.job
        proposed = job.record.state is State.PROPOSED
        async with job.admit(review=self.action.review(job.record.args) if proposed else None) as attempt:
            expires = attempt.approval_expires or job.record.approved_until
            if proposed:
                note = f"by a person, until {format_time(expires)}" if expires else ""
                await job.move(Signal.APPROVE, note, approved_until=expires)
            prepared = await self._prepare()
            if prepared is None:
                attempt.fail(job.record.note)
            elif expires is not None and time.time() >= expires:
                raise ApprovalExpired(f"{self.action.name} was not done: its approval ran out", job.record)
            else:
                await job.move(Signal.SEND, approved_until=expires, **prepared)
                await self._send(attempt)

    async def _prepare(self) -> dict[str, Any] | None:
        """Read, check and compute. Returns what the ledger is to keep, or None if it has paused."""
        job, action = self.job, self.action
        # A draft that may still land is sent again as it was, under the same ETag, so that at most one copy can.
        resending = action.compute is not None and job.record.doubted
        fields: dict[str, Any] = {}
        if action.compute and not resending:
            value, etag = await updates.read(job)
            fields = {"value": value, "etag": etag, "draft": None}
        elif action.read and not resending:
            fields = {"value": as_stored(await job.call(action.read, job.step()), "the value read")}
        if action.precondition and not await job.call(action.precondition, job.step(**fields)):
            raise PreconditionFailed(f"{action.name} was not done: its precondition does not hold", job.record)
        if action.compute and not resending:
            try:
                draft = await job.call(action.compute, job.step(**fields))
            except CannotMerge as error:
                await job.pause("update-conflict", f"it cannot be merged: {describe(error)}", **fields)
                return None
            fields["draft"] = updates.checked_draft(action.name, draft)
        return fields

    async def _send(self, attempt: Attempt) -> None:
        job = self.job
        try:
            result = faults.checked(await job.send(self.action.effect, job.step()))
        except Exception as error:
            self._error = error
            if not self._met_conflict():
                raise
            # Neither a failure of the tool nor a loop: the version is new each time.
            attempt.result = {"conflict": job.record.etag, "read": job.record.value}
            return
        await job.move(Signal.ANSWER, result=result_as_stored(result))
        await verify(job)
        attempt.result = job.record.result
        if job.record.state is not State.VERIFIED:
            attempt.fail(job.record.note)

    def _met_conflict(self) -> bool:
        return self.action.compute is not None and self._error is not None and faults.is_conflict(self._error)

    async def _find_out(self) -> None:
        """Leave in-flight, after an error or another worker's death."""
        job, error, conflict = self.job, self._error, self._met_conflict()
        self._error = None
        turned_away = error is not None and faults.was_turned_away(error)
        clear = turned_away and not job.record.doubted
        answer = None if conflict and clear else await ask(job, hoping_for=None if clear else Found.RIGHT)
        if answer and answer.found is not Found.NOTHING and not (clear and answer.found is Found.UNKNOWN):
            await _settle(job, answer, describe(error) if error else "its worker stopped")
        elif conflict:
            self._conflicts += 1
            await job.move(Signal.MISS, "another writer got in first (412)", doubted=False)
        else:
            cause = describe(error) if error else "its worker stopped"
            await job.move(Signal.MISS, f"it did not happen ({cause})", doubted=not clear)

    async def _give_up(self, failure: Failure) -> None:
        job = self.job
        job.failure = failure
        if job.record.state is State.IN_FLIGHT:
            await self._find_out()
        elif job.record.doubted and job.record.state in _UNDECIDED:
            # The earlier request may have landed since, and may even be why the precondition no longer holds.
            await job.move(Signal.DOUBT)
            await self._find_out()
        if job.record.state in (State.PROPOSED, State.APPROVED):
            await job.move(Signal.ABANDON, describe(failure))


async def verify(job: Job) -> None:
    """The target said yes. See whether it meant it."""
    answer = await ask(job, hoping_for=Found.RIGHT)
    if answer.found is Found.NOTHING:
        await job.move(Signal.CLEAR, "the target accepted it, but shows no effect, so there was nothing to undo")
        await job.alert("verification-failed", "was accepted by its target, which shows no effect")
    else:
        await _settle(job, answer, "the target accepted it")


async def _settle(job: Job, answer: Answer, history: str) -> None:
    if answer.found is Found.RIGHT:
        note = "" if job.record.state is State.VERIFYING else f"{history}, but the target shows it done"
        await job.move(Signal.CONFIRM, note, result=answer.result)
    elif answer.found is Found.UNKNOWN:
        await job.pause("action-in-doubt", f"it may or may not have happened: {history}, and {answer.problem}")
    elif job.record.compensates:
        await job.pause("rollback-failed", "the target shows the wrong effect", wrong=True)
    else:
        await job.move(
            Signal.UNDO, "the target shows the wrong effect", wrong=True, doubted=False, result=answer.result
        )
        await job.alert("verification-failed", "had the wrong effect, and is being rolled back")
