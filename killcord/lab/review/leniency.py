"""Breakers and statistics that are set too far out to trip in time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

from killcord.detectors.failures import Failures
from killcord.detectors.rate import CHANCE, RateRule
from killcord.detectors.repeat import Repeat
from killcord.detectors.spawn import Spawn
from killcord.lab.review.gaps import Gap
from killcord.lab.review.reach import blocks, includes
from killcord.policy import Policy
from killcord.records.times import format_duration
from killcord.rule import Rule

_MANY: Final = 25
_ENDLESS: Final = 100
_MODEL_TURN: Final = 15  # seconds that a model may well take from one call to the next
_TRIAL_BUCKETS: Final = 288
_LONG_WARMUP: Final = 7 * 86_400


def lenient_rules(policy: Policy) -> Iterator[Gap]:
    for rule in policy.rules.values():
        if isinstance(rule, Repeat):
            yield from _count(rule, min(filter(None, (rule.times, rule.stretch, rule.old_calls))), "identical calls")
            yield from _excuses(rule)
        elif isinstance(rule, Failures):
            yield from _count(rule, min(rule.times, rule.same_error or rule.times), "failures in a row")
        elif isinstance(rule, RateRule):
            yield from _statistic(rule)
        elif isinstance(rule, Spawn) and rule.depth > _MANY:
            yield _gap(rule, f"lets sub-agents nest {rule.depth} deep", "Set `depth` to about 3.")


def lenient_breakers(policy: Policy) -> Iterator[Gap]:
    responses = {rule.then for rule in policy.rules.values() if blocks(rule)}
    if "open" in responses and policy.breaker.cool_down < _MODEL_TURN / 3:
        problem = f"A breaker cools down in {format_duration(policy.breaker.cool_down)}, before the agent's next call."
        yield Gap("too-lenient", problem, "Set `breaker.cool_down` to 30s or more.")
    escalation = policy.escalation
    escalates = (
        escalation is not None
        and escalation.then != "alert"
        and escalation.within >= policy.breaker.cool_down
        and ((escalation.trips or _ENDLESS) <= _MANY or (escalation.refusals or _ENDLESS + 1) <= _ENDLESS)
    )
    if responses & {"open", "refuse"} and not escalates:
        problem = "An agent can go on tripping breakers and being refused without being halted for it."
        yield Gap("too-lenient", problem, "Set `escalation: {trips: 3, refusals: 20, within: 15m, then: kill}`.")


def _count(rule: Rule[Any], times: int, what: str) -> Iterator[Gap]:
    if times > _MANY:
        fix = "Set `times` between 5 and 20."
        yield _gap(rule, f"trips only after {times:,} {what}", fix, serious=times >= _ENDLESS)


def _excuses(rule: Repeat) -> Iterator[Gap]:
    if rule.within < _MODEL_TURN:
        problem = f"forgets a loop after a pause of {format_duration(rule.within)}, which a model's turn outlasts"
        yield _gap(rule, problem, "Set `within` to several minutes.", serious=True)
    always_waits = rule.waiting_gap is not None and rule.waiting_gap < _MODEL_TURN / 3
    if always_waits or all(includes(rule.waiting, tools) for tools in rule.tools):
        problem = f"takes nearly every call for a wait, so a loop runs for {format_duration(rule.patience)}"
        yield _gap(rule, problem, "Name only tools that wait in `waiting`, and keep `waiting_gap` at 30s or more.")


def _statistic(rule: RateRule[Any]) -> Iterator[Gap]:
    if missed := [factor for factor in (10, 100) if not _notices(rule, factor)]:
        length = format_duration(_TRIAL_BUCKETS * rule.bucket)
        problem = f"stays silent through {length} at {missed[-1]} times the usual rate"
        yield _gap(rule, problem, "Lower its `threshold`, or run `killcord tune`.", serious=missed[-1] == 100)
    if rule.baseline is None and (rule.warmup or 0) > _LONG_WARMUP:
        problem = f"is blind for an agent's first {format_duration(rule.warmup or 0)}"
        yield _gap(rule, problem, "Shorten its `warmup`, or give it a baseline with `killcord tune`.")


def _notices(rule: RateRule[Any], factor: int) -> bool:
    """The rule itself is tried, on an agent that is steady unless it was tuned to another."""
    usual = max(2.0, max(rule.baseline or (2.0,)) * rule.bucket / 60)
    trial = replace(rule, baseline=rule.baseline or (usual * 60 / rule.bucket,), spread=rule.spread or CHANCE)
    state = trial.new_state()
    for index in range(1, _TRIAL_BUCKETS + 1):
        trial.advance(state, index)
        state.count = round(factor * usual)
        if trial.score(state) > trial.threshold:
            return True
    return False


def _gap(rule: Rule[Any], problem: str, fix: str, *, serious: bool = False) -> Gap:
    return Gap("too-lenient", f"The rule {rule.name} {problem}.", fix, serious, rule.name)
