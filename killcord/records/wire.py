"""Events as bytes, and the limits on what is accepted."""

import math
from typing import Annotated, Any, Final

from pydantic import Field, TypeAdapter, ValidationError

from killcord.errors import KillcordError, first_problem
from killcord.records.events import Ack, Call, Event, FoldedCall, Hello, Message, Notice, Outcome

MAX_EVENT_BYTES: Final = 900_000  # under Kafka's default limit on a record
MAX_PAYLOAD_BYTES: Final = 800_000  # guards clip arguments, results and messages to this
MAX_DEPTH: Final = 64

_TYPED: Final[TypeAdapter[Event]] = TypeAdapter(
    Annotated[FoldedCall | Outcome | Message | Notice | Hello | Ack, Field(discriminator="type")]
)
_parse_typed: Final = _TYPED.validator.validate_json
_parse_folded: Final = TypeAdapter(FoldedCall).validator.validate_json
_SERIALIZERS: Final = {
    kind: TypeAdapter(kind).serializer for kind in (Call, FoldedCall, Outcome, Message, Notice, Hello, Ack)
}


class BadEvent(KillcordError):
    """An event that is turned away. The text is the reason."""


def parse_event(raw: bytes) -> Event:
    """Read one event. A call comes back as a `FoldedCall`, whose `type` is None if it is already finished.

    >>> parse_event(b'{"agent": "billing", "tool": "search"}').type is None
    True
    >>> parse_event(b'{"agent": "billing", "tool": "pay", "cost": -1}')
    Traceback (most recent call last):
    killcord.records.wire.BadEvent: cost: Input should be greater than or equal to 0
    """
    if len(raw) > MAX_EVENT_BYTES:
        raise BadEvent(f"the event has {len(raw):,} bytes, and the limit is {MAX_EVENT_BYTES:,}")
    try:
        event = _validate(raw)
    except ValidationError as error:
        raise BadEvent(first_problem(error)) from None
    # Walking every payload would cost more than parsing it, and these searches rule nearly all of them out.
    if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH or raw.find(b"NaN") > 0 or raw.find(b"Infinity") > 0:
        _check_payload(getattr(event, "args", None), 1)
        _check_payload(getattr(event, "result", None), 1)
    return event


def dump_event(event: Event) -> bytes:
    return _SERIALIZERS[type(event)].to_json(event, exclude_none=True)


def event_schema() -> dict[str, Any]:
    """The JSON Schema of an event."""
    schema = TypeAdapter(FoldedCall | Outcome | Message | Notice | Hello | Ack).json_schema()
    for name, kind in schema["$defs"].items():
        if name != FoldedCall.__name__ and "type" in kind["properties"]:
            kind["required"].append("type")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "killcord event", **schema}


def _validate(raw: bytes) -> Event:
    event: Event
    if raw.find(b'"type"') > 0:
        try:
            event = _parse_typed(raw)
        except ValidationError as error:
            if error.errors(include_input=False)[0]["type"] != "union_tag_not_found":
                raise
        else:
            if type(event) is FoldedCall and (event.outcome or event.result is not None or event.result_digest):
                event.type = None
            return event
    call: FoldedCall = _parse_folded(raw)
    call.type = None
    return call


def _check_payload(value: Any, depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise BadEvent(f"{value} is not a JSON number; send it as a string")
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise BadEvent(f"the payload is nested more than {MAX_DEPTH} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_payload(item, depth + 1)
