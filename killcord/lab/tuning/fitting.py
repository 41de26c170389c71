"""Fitting one group's rules, and checking the fit on traffic that it has not seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Final, NamedTuple

import numpy as np

from killcord.detectors.cusum import Cusum
from killcord.detectors.ewma import Ewma
from killcord.detectors.rate import RateRule
from killcord.lab.tuning.baseline import choose_shape, fit_baseline
from killcord.lab.tuning.delays import Delays, measure_delays
from killcord.lab.tuning.grouping import Group
from killcord.lab.tuning.limits import Suggestion
from killcord.lab.tuning.plan import Job
from killcord.lab.tuning.search import score, threshold_for
from killcord.lab.tuning.traffic import Calls, Traffic

FEWEST_CALLS: Final = 50
FITTED_SHARE: Final = 0.7

_DEFAULTS: Final = {rule.kind: rule.threshold for rule in (Ewma(), Cusum())}


class Alarm(NamedTuple):
    agent: str
    rule: str
    bucket: float
    """When the bucket began in which the finding is made."""


class Check(NamedTuple):
    """The same method, fitted to the calls before `cut` and tried on those after."""

    cut: float
    rules: list[RateRule[Any]]
    alarms: list[Alarm]
    exposures: dict[str, float]
    """For how many seconds each agent was watched after the cut."""


@dataclass
class TunedGroup:
    """With too few calls to learn from, `rules` are as the policy had them, and there are no `delays`."""

    group: Group
    rules: list[RateRule[Any]]
    calls: int
    alarms: list[Alarm] = field(default_factory=list)
    """What `rules` raise on the traffic that they were fitted to."""
    check: Check | None = None
    delays: Delays | None = None
    limits: list[Suggestion] = field(default_factory=list)


def fit_group(job: Job, traffic: Traffic, allowance: Mapping[str, float]) -> TunedGroup:
    """`allowance` has the alarms per second that one rule may raise on each agent."""
    members, watched = job.group.members, traffic.watched_by(job.rules[0], job.group.members)
    tuned = TunedGroup(job.group, job.rules, sum(len(calls.times) for calls in watched))
    if tuned.calls < FEWEST_CALLS:
        return tuned
    shape = choose_shape(watched, max(rule.bucket for rule in job.rules))

    def fit_before(cut: float) -> tuple[list[RateRule[Any]], list[Alarm]]:
        allowed = sum(calls.exposure_before(cut) * allowance[calls.agent] for calls in members)
        return _fit(job.rules, watched, shape, allowed, cut)

    tuned.rules, tuned.alarms = fit_before(inf)
    tuned.delays = measure_delays(tuned.rules, watched)
    # On the hour, so that no bucket of the usual widths lies on both sides.
    cut = float(np.quantile(np.concatenate([calls.times for calls in watched]), FITTED_SHARE)) // 3600 * 3600
    if sum(int(np.searchsorted(calls.times, cut)) for calls in watched) >= FEWEST_CALLS:
        rules, alarms = fit_before(cut)
        exposures = {calls.agent: calls.exposure - calls.exposure_before(cut) for calls in members}
        tuned.check = Check(cut, rules, [alarm for alarm in alarms if alarm.bucket >= cut], exposures)
    return tuned


def _fit(
    templates: Sequence[RateRule[Any]], agents: Sequence[Calls], shape: int, allowed: float, cut: float
) -> tuple[list[RateRule[Any]], list[Alarm]]:
    """Rules that are fitted to the calls before the cut, and their alarms on all the calls."""
    early = [calls.keeping(calls.times < cut) for calls in agents]
    rates, spread = fit_baseline(early, max(rule.bucket for rule in templates), shape)
    rules, alarms = [], []
    for template in templates:
        rule = replace(template, baseline=rates, spread=spread)
        scores = score(rule, agents)
        threshold = threshold_for(scores.peaks(before=cut), allowed, cautious=_DEFAULTS[rule.kind])
        rules.append(replace(rule, threshold=threshold))
        rows = scores.alarms(threshold)
        alarms += [Alarm(agents[scores.agents[row]].agent, rule.name, float(scores.starts[row])) for row in rows]
    return rules, alarms
