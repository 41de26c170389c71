"""Opening breakers, meeting them, and probing them."""

from collections.abc import Iterator
from typing import Final

from killcord.engine.state import AgentState, ScopeState, SessionState
from killcord.engine.turn import Refusal, Turn
from killcord.limits.breaker import Breaker, Signal, State
from killcord.records.control import BreakerChange
from killcord.records.events import Call
from killcord.rule import Attempt

_MAX_PER_SCOPE: Final = 64
_ABANDONED_AFTER: Final = 3600


def meet(turn: Turn, call: Call, attempt: Attempt) -> Refusal | None:
    """Refuse a call that a breaker blocks, or make it the probe of every breaker in its way."""
    settings, in_the_way = turn.policy.breaker, []
    for scope, key, breaker in _all(turn):
        if breaker.rule not in turn.rulebook.rules or turn.now > breaker.until + _ABANDONED_AFTER:
            if not breaker.has_room(turn.now, settings) and breaker.probes:
                continue
            send(turn, scope, key, Signal.RESET, "its path has not been used since it cooled down")
        elif turn.rulebook.blocks(breaker.rule, breaker.paths, call):
            send(turn, scope, key, Signal.COOLED_DOWN)
            in_the_way.append((key, breaker))
    for _, breaker in in_the_way:
        if call.refused or not breaker.has_room(turn.now, settings):
            return Refusal(breaker.rule, "open", breaker.reason, "excused" if breaker.blameless else "counts")
    for _, breaker in in_the_way:
        breaker.start_probe(attempt.number, turn.now, settings)
        turn.rulebook.forgive_paths(breaker.rule, breaker.paths, turn.agent, turn.session)
    attempt.probes = tuple(key for key, _ in in_the_way)
    return None


def end_probes(turn: Turn, attempt: Attempt, signal: Signal | None, *, rule: str | None = None) -> None:
    """Report a probe's result, to one rule's breakers or to all. With no signal, its place is simply freed."""
    for scope, key, breaker in _all(turn):
        if key in attempt.probes and rule in (None, breaker.rule) and breaker.end_probe(attempt.number) and signal:
            send(turn, scope, key, signal, "a probe succeeded")


def covering(scope: ScopeState, rule: str, paths: tuple[str, ...]) -> str | None:
    """The rule's breaker that already blocks one of these paths."""
    wanted = set(paths)
    return next((key for key, it in scope.breakers.items() if it.rule == rule and wanted.intersection(it.paths)), None)


def trip(turn: Turn, scope: ScopeState, key: str, breaker: Breaker) -> None:
    if len(scope.breakers) >= _MAX_PER_SCOPE:
        coolest = min(scope.breakers, key=lambda other: scope.breakers[other].until)
        send(turn, scope, coolest, Signal.RESET, f"it was the oldest of {_MAX_PER_SCOPE}")
    scope.breakers[key] = breaker
    send(turn, scope, key, Signal.TRIP)


def reset(turn: Turn, scope: ScopeState, why: str, only: str | None = None) -> None:
    for key, breaker in list(scope.breakers.items()):
        if only in (None, key):
            session = scope if isinstance(scope, SessionState) else turn.session
            turn.rulebook.forgive_paths(breaker.rule, breaker.paths, turn.agent, session)
            send(turn, scope, key, Signal.RESET, why)


def send(turn: Turn, scope: ScopeState, key: str, signal: Signal, why_closed: str = "") -> None:
    breaker = scope.breakers[key]
    if not breaker.send(signal, turn.now, turn.policy.breaker):
        return
    change = describe(turn.agent, scope, key, turn.received or turn.now)
    turn.outputs.append(change)
    if breaker.state is State.CLOSED:
        del scope.breakers[key]
        turn.resolve(key, breaker.rule, f"the breaker closed: {why_closed}", change.session)
    if change.session is not None:
        (turn.agent.tripped.add if scope.breakers else turn.agent.tripped.discard)(change.session)
        if turn.agent.changed is not None:
            turn.agent.changed.add(change.session)


def describe(agent: AgentState, scope: ScopeState, key: str, ts: float) -> BreakerChange:
    breaker = scope.breakers[key]
    return BreakerChange(
        id=key,
        ts=ts,
        agent=agent.name,
        session=scope.name if isinstance(scope, SessionState) else None,
        rule=breaker.rule,
        paths=breaker.paths,
        state=breaker.state.value,
        until=breaker.until,
        reason=breaker.reason,
    )


def _all(turn: Turn) -> Iterator[tuple[ScopeState, str, Breaker]]:
    for scope in (turn.agent, turn.session):
        for key, breaker in list(scope.breakers.items()):
            yield scope, key, breaker
