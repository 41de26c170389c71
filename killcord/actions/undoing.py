"""Taking one action back."""

from killcord.actions import faults, updates
from killcord.actions.asking import ask
from killcord.actions.declaration import ByHand, Found, Hook, Irreversible, Step
from killcord.actions.errors import LedgerError
from killcord.actions.job import Job, describe
from killcord.actions.states import Signal, State


async def undo_without_compensation(job: Job) -> bool:
    """False if it takes a compensating action, which is the worker's to run."""
    action, undo = job.action, job.action.undo
    if action.verify is None and job.record.wrong:
        await _undo_directly(job, action.effect, updates.restoring(job))
    elif isinstance(undo, ByHand):
        await job.pause("undo-by-hand", f"a person must undo it: {undo.instructions}")
    elif isinstance(undo, Irreversible):
        await job.pause("rollback-failed", "it should be undone, and cannot be")
    elif callable(undo):
        await _undo_directly(job, undo, job.step())
    else:
        return False
    return True


async def _undo_directly(job: Job, undo: Hook, step: Step) -> None:
    """An undo has consequences too, so the target is asked before it and after it."""

    async def attempt() -> None:
        if await _still_stands(job):
            async with job.admit(undo=True):
                await job.move(Signal.SEND, job.record.note, doubted=True)
                faults.checked(await job.send(undo, step))

    problem = "the undo was accepted, but the target still shows the effect"
    try:
        await job.action.retry.run(job.place.mode, attempt)
    except LedgerError:
        raise
    except Exception as error:
        problem = f"the undo failed with {describe(error)}"
    if job.record.state is State.UNDOING and await _still_stands(job):
        await job.pause("rollback-failed", problem)


async def _still_stands(job: Job) -> bool:
    """If not, the action has come to rest: rolled back, or waiting for a person."""
    answer = await ask(job, hoping_for=Found.NOTHING if job.record.doubted else None)
    if answer.found is Found.NOTHING:
        await job.move(Signal.CLEAR, job.record.note)
    elif answer.found is Found.UNKNOWN:
        await job.pause("rollback-failed", f"it may or may not have been undone: {answer.problem}")
    return job.record.state is State.UNDOING
