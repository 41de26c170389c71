"""Bursts, against a baseline that follows the agent."""

from dataclasses import dataclass
from math import sqrt

from killcord.detectors.rate import RateRule, RateState, Reading


@dataclass(kw_only=True)
class Ewma(RateRule):
    kind = "ewma"

    threshold: float = 5.0

    def close(self, state: RateState) -> None:
        state.mean += (sqrt(state.count) - state.mean) / min(state.seen + 1, 24)

    def reading(self, state: RateState) -> Reading:
        return super().reading(state)._replace(statistic=self.score(state))
