"""What the rules on an agent's call rate have in common."""

from dataclasses import dataclass
from math import sqrt
from typing import Final, NamedTuple

from killcord.records.events import Call
from killcord.rule import EVERY_CALL, Attempt, Hit, Rule

_WIDTH: Final = 300


class Reading(NamedTuple):
    """Where a rule stands, for a chart. Rates are in calls per minute. While a rule learns, its statistic is 0."""

    rate: float
    baseline: float
    statistic: float
    threshold: float


@dataclass(slots=True)
class RateState:
    bucket: int = 0
    count: int = 0
    seen: int = 0
    mean: float = 0.0
    statistic: float = 0.0
    firing: bool = False


@dataclass(kw_only=True)
class RateRule(Rule[RateState]):
    state_type = RateState
    timed = True
    statistical = True

    threshold: float

    def close(self, state: RateState) -> None:
        raise NotImplementedError

    def score(self, state: RateState) -> float:
        return sqrt(state.count) - state.mean if state.seen >= 6 else 0.0

    def on_call(self, state: RateState, call: Call, attempt: Attempt, now: float) -> Hit | None:
        if (bucket := int(now // _WIDTH)) > state.bucket:
            if state.count:
                self.close(state)
                state.seen += 1
            state.bucket, state.count = bucket, 0
        state.count += 1
        rate, baseline, statistic, threshold = self.reading(state)
        fresh, state.firing = not state.firing, statistic > threshold
        if not state.firing:
            return None
        return Hit(f"{rate:.3g} calls a minute, and the baseline is {baseline:.3g}", fresh=fresh)

    def reading(self, state: RateState) -> Reading:
        return Reading(state.count * 60 / _WIDTH, state.mean**2 * 60 / _WIDTH, state.statistic, self.threshold)

    def path_of(self, call: Call) -> str:
        return EVERY_CALL

    def on_probe(self, state: RateState, paths: tuple[str, ...]) -> None:
        state.count, state.statistic = 0, 0.0
