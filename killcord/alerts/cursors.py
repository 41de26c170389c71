"""How far each named group has read the alerts topic."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from killcord.errors import KillcordError, first_problem
from killcord.log.protocol import Log, Record, Topic
from killcord.records.events import MAX_NAME


class Cursor(BaseModel, frozen=True):
    v: Literal[1] = 1
    offsets: dict[int, NonNegativeInt]
    """The next offset to read in each partition."""


def load_cursor(log: Log, group: str) -> dict[int, int] | None:
    key, latest = _key(group), None
    for entry in log.read(Topic.CURSORS, {0: 0}):
        if entry.key == key:
            latest = entry.value
    try:
        return None if latest is None else Cursor.model_validate_json(latest).offsets
    except ValidationError as error:
        raise KillcordError(
            f"cannot read where the group {group} had got to ({first_problem(error)}); upgrade, or use a new group"
        ) from None


def save_cursor(log: Log, group: str, offsets: Mapping[int, int]) -> None:
    log.append([Record(Topic.CURSORS, 0, _key(group), Cursor(offsets=offsets).model_dump_json().encode())])


def _key(group: str) -> bytes:
    if not 0 < len(group) <= MAX_NAME or not group.isprintable():
        raise KillcordError(f"a group's name has 1 to {MAX_NAME} printable characters")
    return f"alerts/{group}".encode()
