"""From the fields that a reader found to an event within the wire's limits."""

import json
from typing import Any, Final

from killcord.records.events import Event
from killcord.records.payloads import digest_of
from killcord.records.wire import MAX_PAYLOAD_BYTES, BadEvent, parse_event
from killcord.traces.shapes import Object

_ROOM_FOR_A_RESULT: Final = 50_000


def build_event(fields: Object) -> Event:
    """No payload is turned away: as in a guard, a long one is clipped, and one that JSON cannot carry becomes text.

    >>> call = build_event({"agent": "a", "tool": "read", "args": {"n": float("nan")}, "result": "x" * 10**6})
    >>> call.args, len(call.result) < 900_000, call.clipped
    ('{"n": NaN}', True, True)
    """
    try:
        return parse_event(encode(fields))
    except BadEvent:
        fields, room = dict(fields), MAX_PAYLOAD_BYTES
    for key in ("args", "text", "result"):
        if fields.get(key) is not None:
            room = _fit(fields, key, room) + _ROOM_FOR_A_RESULT
    return parse_event(encode(fields))


def encode(value: Any) -> bytes:
    # JavaScript cuts strings between the halves of an emoji, and half of one has no UTF-8.
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _fit(fields: Object, key: str, room: int) -> int:
    """Make one payload fit, and return the room that is left."""
    raw = encode(fields[key])
    if len(raw) <= room and _is_acceptable(raw):
        return room - len(raw)
    whole = text = fields[key] if isinstance(fields[key], str) else raw.decode()
    while (size := len(encode(text))) > room:
        text = text[: len(text) * room // size * 99 // 100]
    fields[key] = text
    if text != whole:
        fields["clipped"] = True
        if key == "result":
            fields["result_digest"] = digest_of(whole)
    return room - size


def _is_acceptable(payload: bytes) -> bool:
    try:
        parse_event(b'{"agent": "-", "tool": "-", "args": %b}' % payload)
    except BadEvent:
        return False
    return True
