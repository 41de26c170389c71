"""Layers of defence that a policy lacks, or has switched off."""

from collections.abc import Iterator
from typing import Any, Final

from killcord.detectors.canary import Canary
from killcord.detectors.rate import RateRule, format_rate
from killcord.lab.review.gaps import Gap, listed
from killcord.lab.review.reach import agent_globs, applies_to, blocks, includes
from killcord.limits.limit import Limit
from killcord.policy import Policy
from killcord.records.findings import SEVERITY
from killcord.records.times import format_duration
from killcord.rule import Rule

_FAR_ABOVE: Final = 20  # times the busiest hour's baseline
_LONG_LEASE: Final = 300
_ENDLESS_LEASE: Final = 3600
_ADD_A_LIMIT: Final = (
    "Add a rule such as `calls: {kind: limit, max: 200, per: 10m, then: kill}`; `killcord tune` suggests a max."
)


def canaries(policy: Policy) -> Iterator[Gap]:
    rules = [rule for rule in policy.rules.values() if isinstance(rule, Canary)]
    if not rules:
        problem = "There is no canary, so an agent that steals secrets at an ordinary pace goes unnoticed."
        yield Gap("no-canary", problem, "Make one with `killcord canary new cloud-key`, and plant it.")
    elif not any(map(blocks, rules)):
        yield Gap("no-canary", "The canaries only report, so a theft goes ahead.", "Give their rule `then: kill`.")


def hard_limits(policy: Policy) -> Iterator[Gap]:
    limits = [rule for rule in policy.rules.values() if isinstance(rule, Limit) and rule.sum is None and blocks(rule)]
    if not limits:
        problem = "No enforced limit counts calls, so a runaway that rises slowly, or from its start, has no ceiling."
        yield Gap("no-hard-limit", problem, _ADD_A_LIMIT, serious=True)
        return
    groups = agent_globs(policy)
    over = {agents: [limit for limit in limits if applies_to(limit, agents)] for agents in groups}
    for rule in policy.rules.values():
        if isinstance(rule, RateRule):
            yield from _behind(rule, {agents: over[agents] for agents in groups if applies_to(rule, agents)})
    if bare := [agents for agents in groups if not any(includes(limit.tools, "*") for limit in over[agents])]:
        yield Gap("no-hard-limit", f"No limit counts all the calls of {_agents(bare)}.", _ADD_A_LIMIT)


def enforcement(policy: Policy) -> Iterator[Gap]:
    if policy.mode == "shadow":
        problem = "The policy is in shadow mode: no rule blocks anything, and guards carry on without a monitor."
        yield Gap("not-enforced", problem, "Remove `mode: shadow` once its findings look right.", serious=True)
    for rule in policy.rules.values():
        if rule.shadow and rule.then != "alert":
            problem = f"The rule {rule.name} is in shadow, so it reports and blocks nothing."
            yield Gap("not-enforced", problem, "Remove its `shadow` once its findings look right.", rule=rule.name)
    responses = {rule.then for rule in policy.rules.values() if blocks(rule)}
    escalation = policy.escalation
    if escalation and responses & {"refuse", "open"} and (escalation.trips or escalation.refusals):
        responses.add(escalation.then)
    if all(SEVERITY[response] < SEVERITY["stop"] for response in responses):
        problem = "Neither a rule nor escalation ever stops a session or kills an agent, so that waits for a person."
        yield Gap("no-kill-path", problem, "Give a hard limit `then: kill`, or `then: stop`.", serious=True)


def failing_open(policy: Policy) -> Iterator[Gap]:
    if policy.on_silence == "allow":
        problem = "Guards fail open: an agent that loses the monitor runs on, and no new kill can reach it."
        yield Gap("fails-open", problem, "Remove `on_silence: allow`; a longer `lease` rides out restarts.", True)
    elif policy.lease > _LONG_LEASE:
        problem = f"An agent that loses the monitor runs on for {format_duration(policy.lease)}, beyond any kill."
        yield Gap("fails-open", problem, "Set `lease` to 30s, or just over a failover.", policy.lease >= _ENDLESS_LEASE)


def _behind(rule: RateRule[Any], limits: dict[str, list[Limit]]) -> Iterator[Gap]:
    """`limits` has those over each set of agents that the rule covers."""
    backing = {agents: [_backing(rule, tools, over) for tools in rule.tools] for agents, over in limits.items()}
    if bare := [agents for agents, by_tool in backing.items() if not all(by_tool)]:
        problem = (
            f"No enforced limit counts what {rule.name} watches, for {_agents(bare)}. A statistic can be outwaited."
        )
        yield Gap("no-hard-limit", problem, _ADD_A_LIMIT, serious=True, rule=rule.name)
    elif rule.baseline and backing:
        ceiling = max(min(60 * it.max / it.per for it in found) for by_tool in backing.values() for found in by_tool)
        if ceiling > _FAR_ABOVE * max(*rule.baseline, 1):
            problem = (
                f"The limit behind {rule.name} allows {format_rate(ceiling)} calls a minute, "
                f"and the baseline is at most {format_rate(max(rule.baseline))}."
            )
            yield Gap("no-hard-limit", problem, "Enforce the limit that `killcord tune` suggests.", rule=rule.name)


def _backing(rule: Rule[Any], tools: str, limits: list[Limit]) -> list[Limit]:
    """A limit for each session is no ceiling on an agent, which can start more of them."""
    return [limit for limit in limits if limit.scope in ("agent", rule.scope) and includes(limit.tools, tools)]


def _agents(globs: list[str]) -> str:
    return "agents in general" if "*" in globs else f"the agents {listed(globs)}"
