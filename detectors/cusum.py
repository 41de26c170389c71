"""Drift, against a baseline that the agent cannot drag."""

from dataclasses import dataclass
from math import sqrt

from killcord.detectors.rate import RateRule, RateState


@dataclass(kw_only=True)
class Cusum(RateRule):
    kind = "cusum"

    threshold: float = 8.0

    def close(self, state: RateState) -> None:
        if state.seen < 200:
            state.mean += (sqrt(state.count) - state.mean) / (state.seen + 1)
        else:
            state.statistic = max(0.0, state.statistic + self.score(state) - 0.7)
