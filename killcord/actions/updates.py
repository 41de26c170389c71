"""Read, compute, write with If-Match: what an update does that a plain action does not."""

import re
from typing import Any, Final

from killcord.actions import faults
from killcord.actions.declaration import Found, Step
from killcord.actions.job import Job
from killcord.actions.record import ActionRecord, as_stored
from killcord.actions.states import State
from killcord.errors import KillcordError

MAX_ETAG: Final = 1024

_ABSENT: Final = object()


class UnusableETag(KillcordError):
    pass


def strong(etag: object) -> str:
    """The ETag exactly as it came, if it names one version and no other (RFC 9110, 8.8.3 and 13.1.1).

    >>> strong('"v7"')
    '"v7"'
    >>> strong('W/"v7"')
    Traceback (most recent call last):
    killcord.actions.updates.UnusableETag: a safe update needs a strong ETag, and the target gave a weak one
    """
    if not isinstance(etag, str) or not etag.strip():
        given = "none"
    elif etag.strip().upper().startswith("W/"):
        given = "a weak one"
    elif etag.strip() == "*":
        given = "*, which matches any version"
    elif len(etag) > MAX_ETAG or not etag.isprintable() or ("," in etag and not re.fullmatch(r'"[^"]*"', etag)):
        given = "something that is not one ETag"
    else:
        return etag
    raise UnusableETag(f"a safe update needs a strong ETag, and the target gave {given}")


async def read(job: Job) -> tuple[Any, str]:
    assert job.action.read is not None
    answer = faults.checked(await job.call(job.action.read, job.step()))
    if not (isinstance(answer, tuple) and len(answer) == 2):
        raise KillcordError(f"{job.action.name}: its read must return (value, etag)")
    return as_stored(answer[0], "the value read"), strong(answer[1])


def checked_draft(name: str, draft: Any) -> Any:
    if draft is None:
        raise KillcordError(f"{name} returned None, which would wipe the target; it must return the new value")
    return as_stored(draft, "the new value")


async def compare(job: Job) -> Found:
    """The verification of an update that has none of its own: what can be told from the value and its ETag."""
    record = job.record
    value, etag = await read(job)
    if record.state is State.UNDOING:
        return Found.WRONG if etag == record.result else Found.NOTHING if value == record.value else Found.UNKNOWN
    if record.state is State.IN_FLIGHT:
        # Another writer with the same intent leaves the same value, so only an unchanged ETag proves anything.
        return Found.NOTHING if etag == record.etag else Found.UNKNOWN
    if _shows_change(record, value):
        return Found.RIGHT
    if etag == record.etag:
        return Found.NOTHING
    if not _names_new_version(record):
        return Found.UNKNOWN
    # A later write hides this one, and the version that the target said it made is all the evidence there is.
    return Found.WRONG if etag == record.result else Found.RIGHT


def restoring(job: Job) -> Step:
    """The write that puts back the value read. It lands only while this update's own wrong version is the latest."""
    step = job.step(etag=job.record.result, draft=job.record.value)
    step.key = step.undo_key
    return step


def _names_new_version(record: ActionRecord) -> bool:
    """Whether the write returned another ETag like the one read, and not the response or its body."""
    form = r'"[^"]+"' if str(record.etag).startswith('"') else r'[^"\s]+'
    return isinstance(record.result, str) and record.result != record.etag and bool(re.fullmatch(form, record.result))


def _shows_change(record: ActionRecord, value: Any) -> bool:
    """Of an object, only the fields that the draft changed count, since a target may keep others, such as a date."""
    before, draft = record.value, record.draft
    if not all(isinstance(it, dict) for it in (before, draft, value)):
        return bool(value == draft)
    changed = [name for name in {*before, *draft} if before.get(name, _ABSENT) != draft.get(name, _ABSENT)]
    return all(value.get(name, _ABSENT) == draft.get(name, _ABSENT) for name in changed)
