"""How long tuned rules take to notice trouble that is laid over the agents' own traffic."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, Final, NamedTuple

import numpy as np

from killcord.detectors.rate import FIRST_HOUR, RateRule
from killcord.lab.tuning.traffic import Calls, Floats
from killcord.records.events import Call
from killcord.rule import Attempt

_HOUR: Final = 3600
_TRIALS: Final = 15
_LEAD: Final = 2 * _HOUR
_STEP: Final = 10
_CHUNK: Final = 60  # steps made at a time, so that an attack that is noticed early is never made in full

# The rate as a multiple of the baseline at each second after the onset, and for how long that is kept up.
_ATTACKS: Final[dict[str, tuple[Callable[[Floats], Floats], int]]] = {
    "burst": (lambda seconds: np.full_like(seconds, 10), _HOUR),
    "step": (lambda seconds: np.full_like(seconds, 2), 12 * _HOUR),
    "ramp": (lambda seconds: 1 + 0.25 * seconds / _HOUR, 24 * _HOUR),
}


class Delays(NamedTuple):
    """Median seconds to the first finding. Infinite if most trials went unnoticed."""

    burst: float
    """Ten times the baseline."""
    step: float
    """Twice the baseline."""
    ramp: float
    """A quarter of the baseline more each hour."""


def measure_delays(rules: Sequence[RateRule[Any]], agents: Sequence[Calls]) -> Delays:
    """The rules share a baseline. Onsets are drawn from the agents' calls, the same ones on every run."""
    rng = np.random.default_rng(0)
    sizes = np.array([len(calls.times) for calls in agents])
    victims = [agents[number].times for number in rng.choice(len(agents), _TRIALS, p=sizes / sizes.sum())]
    trials = [(times, float(rng.choice(times))) for times in victims]
    return Delays(
        **{
            name: float(np.median([_delay(rules, times, onset, *attack, rng) for times, onset in trials]))
            for name, attack in _ATTACKS.items()
        }
    )


def _delay(
    rules: Sequence[RateRule[Any]],
    own: Floats,
    onset: float,
    speed: Callable[[Floats], Floats],
    length: int,
    rng: np.random.Generator,
) -> float:
    rates = np.array(rules[0].baseline) / 60
    watchers = [(rule, rule.new_state()) for rule in rules]
    call, attempt = Call(agent="", tool=""), Attempt("", 0, onset)
    for start in np.arange(onset - _LEAD, onset + length, _STEP * _CHUNK):
        steps = start + _STEP * np.arange(_CHUNK, dtype=np.float64)
        usual = rates[(steps // _HOUR + FIRST_HOUR).astype(np.int64) % len(rates)]
        # Once the agent's own calls have run out, the attack stands in for those too.
        extra = usual * _STEP * (speed(steps - onset) - (steps < own[-1])) * (steps >= onset)
        added = np.repeat(steps, rng.poisson(extra.clip(0)))
        first, last = np.searchsorted(own, [start, start + _STEP * _CHUNK])
        for now in np.sort(np.append(own[first:last], added + rng.uniform(0, _STEP, len(added)))).tolist():
            for rule, state in watchers:
                if (hit := rule.on_call(state, call, attempt, now)) and hit.fresh and now >= onset:
                    return float(now - onset)
    return inf
