"""Hard limits that normal traffic would never meet."""

from collections.abc import Sequence
from math import ceil, log10
from typing import Final, NamedTuple

from killcord.lab.tuning.traffic import Calls
from killcord.limits.limit import Limit
from killcord.limits.window import MAX_ENTRIES
from killcord.policy import Policy

_WINDOW: Final = 600.0


class Suggestion(NamedTuple):
    per: float
    peak: int
    """The most calls that any one agent made in such a window."""
    max: int
    existing: str | None
    """The policy's tightest limit over this window that binds every agent of the group."""
    existing_max: int | None

    @property
    def tightens(self) -> bool:
        return self.max <= MAX_ENTRIES // 2 and (self.existing_max is None or self.max < self.existing_max)

    @property
    def is_exceeded(self) -> bool:
        """Whether the existing limit would stop normal traffic."""
        return self.existing_max is not None and self.peak > self.existing_max


def suggest_limits(policy: Policy, agents: Sequence[Calls], headroom: float) -> list[Suggestion]:
    """One for each window over which the policy limits all of an agent's calls, or else one for ten minutes."""
    existing: dict[float, Limit] = {}
    counting = (rule for rule in policy.rules.values() if isinstance(rule, Limit) and _counts_every_call(rule))
    for rule in sorted(counting, key=lambda rule: rule.max):
        if all(rule.covers(calls.agent) for calls in agents):
            existing.setdefault(rule.per, rule)
    suggestions = []
    for per in sorted(existing) or [_WINDOW]:
        peak, limit = max(int(calls.loads(per).max()) for calls in agents), existing.get(per)
        name, most = (limit.name, int(limit.max)) if limit else (None, None)
        suggestions.append(Suggestion(per, peak, round_up(peak * headroom), name, most))
    return suggestions


def round_up(amount: float) -> int:
    """To two figures.

    >>> round_up(7.5), round_up(76), round_up(1234)
    (8, 76, 1300)
    """
    unit: int = 10 ** max(0, int(log10(amount)) - 1)
    return ceil(amount / unit) * unit


def _counts_every_call(rule: Limit) -> bool:
    return rule.sum is None and rule.tools == ("*",) and rule.scope == "agent" and not rule.shadow
