"""Asking the target what happened."""

import time
from dataclasses import dataclass
from typing import Any, Final

from killcord.actions import updates
from killcord.actions.declaration import Found
from killcord.actions.errors import LedgerError
from killcord.actions.job import Job, describe
from killcord.actions.record import result_as_stored
from killcord.errors import KillcordError

_POLL: Final = 0.25


@dataclass(frozen=True)
class Answer:
    found: Found
    result: Any
    """The effect's result, which `verify` may have found again."""
    problem: str = "its verification cannot tell"
    """Why it is unknown, if it is."""


async def ask(job: Job, *, hoping_for: Found | None) -> Answer:
    """A target that cannot be read is retried, and then unknown. One that lags has `settle` seconds to catch up."""
    deadline = time.monotonic() + job.action.settle
    while True:
        try:
            answer = await job.action.retry.run(job.place.mode, lambda: _look(job))
        except LedgerError:
            raise
        except Exception as error:
            return Answer(Found.UNKNOWN, job.record.result, f"its verification failed with {describe(error)}")
        if hoping_for in (None, answer.found) or time.monotonic() >= deadline:
            return answer
        await job.place.mode.sleep(min(_POLL, job.action.settle))


async def _look(job: Job) -> Answer:
    step, verify = job.step(), job.action.verify
    found: object = await job.call(verify, step) if verify else await updates.compare(job)
    if not isinstance(found, Found):
        raise KillcordError(f"a {type(found).__name__}, where it must return Found.RIGHT, WRONG, NOTHING or UNKNOWN")
    return Answer(found, result_as_stored(step.result))
