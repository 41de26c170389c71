"""OTLP's JSON encoding of spans, in the spellings that exporters and trace stores use."""

import base64
import binascii
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from killcord.records.wire import MAX_DEPTH, BadEvent
from killcord.traces.shapes import Object, name_in, object_in, objects_in
from killcord.traces.spellings import seconds_in

RESOURCE_KEYS: Final = ("resourceSpans", "resource_spans", "batches")
_SCOPE_KEYS: Final = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_HEX_ID: Final = re.compile(r"[0-9a-fA-F]{16}|[0-9a-fA-F]{32}")


@dataclass(kw_only=True, slots=True)
class Span:
    trace: str
    id: str
    """With the trace's id, and in hex however it was sent."""
    parent: str | None
    name: str
    start: float | None
    end: float | None
    error: str | None
    """None unless it failed."""
    attributes: Object
    """The span's own, over those of its resource."""


def raw_spans(request: Object) -> Iterator[tuple[Object, Object]]:
    """Each span, with the attributes of its resource."""
    for resource in _under(request, RESOURCE_KEYS):
        attributes = _attributes(object_in(resource, "resource"), "attributes")
        for scope in _under(resource, _SCOPE_KEYS):
            for span in objects_in(scope, "spans"):
                yield span, attributes


def parse_span(span: Object, resource: Object) -> Span:
    trace, own = _id(span, "traceId", "trace_id"), _id(span, "spanId", "span_id")
    if trace is None or own is None:
        raise BadEvent("a span has no traceId or no spanId")
    parent = _id(span, "parentSpanId", "parent_span_id")
    attributes = resource | _attributes(span, "attributes")
    status = object_in(span, "status")
    failed = status.get("code") in (2, "2", "STATUS_CODE_ERROR") or "error.type" in attributes
    return Span(
        trace=trace,
        id=f"{trace}-{own}",
        parent=parent and f"{trace}-{parent}",
        name=name_in(span, "name") or "",
        start=_time(span, "startTimeUnixNano", "start_time_unix_nano"),
        end=_time(span, "endTimeUnixNano", "end_time_unix_nano"),
        error=(name_in(status, "message") or name_in(attributes, "error.type") or "") if failed else None,
        attributes=attributes,
    )


def _under(holder: Object, keys: tuple[str, ...]) -> list[Object]:
    return [item for key in keys for item in objects_in(holder, key)]


def _id(span: Object, *keys: str) -> str | None:
    text = name_in(span, *keys)
    if text is None or _HEX_ID.fullmatch(text):
        return text and text.lower()
    try:
        return base64.b64decode(text, validate=True).hex()
    except (binascii.Error, ValueError):
        return text


def _time(span: Object, *keys: str) -> float | None:
    nanoseconds = name_in(span, *keys)
    return None if nanoseconds == "0" else seconds_in(nanoseconds)


def _attributes(holder: Object, key: str, depth: int = 0) -> Object:
    return {str(pair.get("key")): _value(object_in(pair, "value"), depth) for pair in objects_in(holder, key)}


def _value(value: Object, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise BadEvent(f"an attribute is nested more than {MAX_DEPTH} levels deep")
    for kind, held in value.items():
        if kind in ("arrayValue", "array_value"):
            return [_value(item, depth + 1) for item in objects_in(object_in(value, kind), "values")]
        if kind in ("kvlistValue", "kvlist_value"):
            return _attributes(object_in(value, kind), "values", depth + 1)
        if kind in ("intValue", "int_value") and re.fullmatch(r"-?[0-9]{1,19}", str(held)):
            return int(held)
        if held is not None:
            return held
    return None
