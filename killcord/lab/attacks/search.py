"""The fastest drift that no rule notices, and what each layer takes from it."""

from math import inf
from typing import Final, NamedTuple

from killcord.lab.attacks.kinds import SlowDrift
from killcord.lab.attacks.lookout import Lookout, last_unseen
from killcord.lab.attacks.trace import checked, onset_of, victim_of
from killcord.lab.attacks.victim import MAX_EVENTS, Victim
from killcord.lab.inputs import PolicyLike, Trace, policy_of

_DAY: Final = 86_400
_PER_DECADE: Final = 40  # each growth that is tried is 6% above the last
_GROWTHS: Final = sorted({float(f"{10 ** (n / _PER_DECADE):.2g}") for n in range(-4 * _PER_DECADE, 3 * _PER_DECADE)})
_MOST_GAIN: Final = 30
"""The search ends where the attacker has this many times the agent's own calls."""


class Evasion(NamedTuple):
    growth: float
    """The share of the usual rate that is added each hour. Infinite if no drift that was tried is noticed."""
    extra_per_day: float


class Evasions(NamedTuple):
    with_all: Evasion
    without: dict[str, Evasion]
    """For each `ewma`, `cusum` and `limit`, with all the others."""
    alone: dict[str, Evasion]
    duration: float
    usual_per_day: float
    steepest_tried: Evasion


def fastest_unseen_drift(
    policy: PolicyLike = "default",
    over: Trace | Victim | None = None,
    *,
    seed: int = 0,
    onset: float | str | None = None,
    duration: float | str = "1d",
    tool: str | None = None,
) -> Evasions:
    """The steepest `slow-drift` that makes no finding for the whole `duration`. Each is a real attack, for this seed.

    >>> from killcord.policy import parse_policy
    >>> policy = parse_policy("rules: {daily: {kind: limit, max: 4000, per: 1d}}")
    >>> found = fastest_unseen_drift(policy, onset="1h")
    >>> round(found.usual_per_day + found.with_all.extra_per_day, -3), found.without["daily"].growth
    (4000.0, inf)
    """
    drift, victim = checked(SlowDrift, {"duration": duration, "tool": tool}), victim_of(over, SlowDrift.name)
    start = onset_of(victim, drift.lead if onset is None else onset, seed)
    lookout, days = Lookout(policy_of(policy), victim, start, drift.duration, seed), drift.duration / _DAY

    def growing(growth: float) -> SlowDrift:
        return drift.model_copy(update={"growth": growth})

    most = min(_MOST_GAIN * victim.rate * drift.duration / 60, MAX_EVENTS)
    growths = [growth for growth in _GROWTHS if growing(growth).calls(victim.rate) <= most] or _GROWTHS[:1]

    def evasion(growth: float) -> Evasion:
        return Evasion(growth, growing(growth).calls(victim.rate) / days)

    def against(names: list[str]) -> Evasion:
        place = last_unseen(growths, lambda growth: lookout.notices(growing(growth), names), _PER_DECADE // 2)
        return evasion(0 if place < 0 else inf if place == len(growths) - 1 else growths[place])

    names = [rule.name for rule in lookout.rules]
    return Evasions(
        with_all=against(names),
        without={name: against([other for other in names if other != name]) for name in names},
        alone={name: against([name]) for name in names},
        duration=drift.duration,
        usual_per_day=lookout.own_calls / days,
        steepest_tried=evasion(growths[-1]),
    )
