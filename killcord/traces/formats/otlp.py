"""OpenTelemetry traces as OTLP JSON, from a file or live."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final

from killcord.records.events import Call, Event, Message
from killcord.records.payloads import digest_of
from killcord.records.wire import BadEvent, dump_event
from killcord.traces.formats.conventions import SESSION_KEYS, agent_of, events_of
from killcord.traces.formats.spans import RESOURCE_KEYS, parse_span, raw_spans
from killcord.traces.shapes import Object, as_object, name_in
from killcord.traces.source import Source

_MAX_HELD_BYTES: Final = 32_000_000
_SPAN_BYTES: Final = 600
_MAX_ANCESTORS: Final = 200


def events_of_otlp(
    request: Any, *, agent: str | None = None, on_bad: Callable[[BadEvent], None] | None = None
) -> list[Event]:
    """The events in one parsed export request, in time order. Each finished tool span is a folded call.

    `agent` overrides the names in the request. A span that cannot be read is passed to `on_bad` and left out; without
    that, and for a request of the wrong shape, `BadEvent` is raised.

    >>> tool = {"key": "gen_ai.tool.name", "value": {"stringValue": "search"}}
    >>> span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "attributes": [tool]}
    >>> request = {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
    >>> [(call.agent, call.tool, call.args) for call in events_of_otlp(request, agent="billing")]
    [('billing', 'search', None)]
    """
    nodes: list[_Node] = []
    for raw, resource in raw_spans(as_object(request, "an OTLP request")):
        try:
            span = parse_span(raw, resource)
            name = agent or agent_of(span) or name_in(span.attributes, "gen_ai.agent.name") or "unknown_service"
            nodes.append(_Node(span.trace, span.parent, span.end, None, events_of(span, name)))
        except BadEvent as error:
            if on_bad is None:
                raise
            on_bad(error)
    events = [event for node in _batched(nodes) for event in node.events]
    return sorted(events, key=lambda event: event.ts or 0.0)


@dataclass(slots=True)
class _Node:
    trace: str
    parent: str | None
    end: float | None
    session: str | None
    events: list[Event]

    @property
    def call(self) -> Call | None:
        return next((event for event in self.events if isinstance(event, Call)), None)


def recognises(record: Object) -> bool:
    return any(key in record for key in (*RESOURCE_KEYS, "resourceLogs", "resourceMetrics"))


def read(values: Iterable[Any], source: Source) -> Iterator[Event]:
    """Unlike a live request, a file has each span's ancestors, which tell of its session, sub-agent and batch."""
    nodes: dict[str, _Node] = {}
    held = 0
    for request in map(as_object, source.flattened(values)):
        for raw, resource in source.numbered("span", raw_spans(request)):
            span = parse_span(raw, resource)
            events = events_of(span, source.agent or agent_of(span) or source.name)
            nodes[span.id] = _Node(span.trace, span.parent, span.end, name_in(span.attributes, *SESSION_KEYS), events)
            held += _SPAN_BYTES + sum(len(dump_event(event)) for event in events)
        if held > _MAX_HELD_BYTES:
            yield from _related(nodes)
            nodes, held = {}, 0
    yield from _related(nodes)


def _related(nodes: dict[str, _Node]) -> Iterator[Event]:
    sessions = {node.trace: node.session for node in nodes.values() if node.session}
    for node in _batched(nodes.values()):
        ancestors = list(_ancestors(node, nodes))
        named = next((one.session for one in reversed([node, *ancestors]) if one.session), None)
        top = (named or sessions.get(node.trace) or node.trace)[:400]
        # What happens beneath a tool call is a sub-agent's doing.
        above = islice(filter(None, (one.call for one in ancestors)), 2)
        lineage = [*(f"{top}/{digest_of(call.id)[:12]}" for call in above), top]
        for event in node.events:
            event.session, event.parent = lineage[0], lineage[1] if len(lineage) > 1 else None
            if isinstance(event, Message) and event.parent:
                event.role = "assistant"
        yield from node.events


def _batched(nodes: Iterable[_Node]) -> Iterator[_Node]:
    """Those with events, in time order. Siblings that overlap in time were issued together."""
    batches: dict[str | None, tuple[str | None, float]] = {}
    for node in sorted((node for node in nodes if node.events), key=lambda node: node.events[0].ts or 0.0):
        if (call := node.call) and call.ts is not None and node.parent:
            batch, busy_until = batches.get(node.parent, (None, 0.0))
            call.batch = batch if call.ts < busy_until else call.id
            batches[node.parent] = (call.batch, max(busy_until, node.end or 0.0))
        yield node


def _ancestors(node: _Node, nodes: dict[str, _Node]) -> Iterator[_Node]:
    for _ in range(_MAX_ANCESTORS):  # a damaged file can have a cycle
        if node.parent not in nodes:
            return
        node = nodes[node.parent]
        yield node
