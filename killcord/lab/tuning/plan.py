"""Which rules to tune, on whose traffic."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from killcord.detectors.cusum import Cusum
from killcord.detectors.ewma import Ewma
from killcord.detectors.rate import RateRule
from killcord.errors import KillcordError
from killcord.lab.tuning.grouping import DEFAULT, Group, form_groups
from killcord.lab.tuning.traffic import Calls
from killcord.policy import Policy


class Job(NamedTuple):
    """Rules on the same tools of the same agents, which therefore share a baseline."""

    group: Group
    rules: list[RateRule[Any]]


def plan(policy: Policy, agents: Sequence[Calls], named: Mapping[str, Sequence[str]]) -> list[Job]:
    """A rule for all agents becomes one for each group. A rule that names its agents is a group already."""
    templates = _templates(policy)
    if named and not any(map(_is_for_all, templates)):
        raise KillcordError("the policy's rules on rates name their agents already; start from one that does not")
    groups = form_groups(agents, named) if any(map(_is_for_all, templates)) else []
    jobs: dict[tuple[tuple[str, ...], ...], Job] = {}
    names = {*policy.rules, *(rule.name for rule in templates)}

    def add(group: Group, rule: RateRule[Any]) -> None:
        jobs.setdefault((group.agents, group.except_agents, rule.tools), Job(group, [])).rules.append(rule)

    for group in groups:
        for rule in filter(_is_for_all, templates):
            name = rule.name if group.name == DEFAULT else unused_name(f"{rule.name:.50}-{group.name}", names)
            names.add(name)
            add(group, replace(rule, name=name, agents=group.agents, except_agents=group.except_agents))
    for rule in templates:
        if not _is_for_all(rule):
            members = [calls for calls in agents if rule.covers(calls.agent)]
            add(Group(DEFAULT if rule.agents == ("*",) else rule.name, rule.agents, rule.except_agents, members), rule)
    return list(jobs.values())


def unused_name(wanted: str, names: Container[str]) -> str:
    """A rule with an inherited rule's name would replace it.

    >>> unused_name("spike", {"spike", "spike-2"})
    'spike-3'
    """
    name, number = wanted, 1
    while name in names:
        name = f"{wanted}-{(number := number + 1)}"
    return name


def _templates(policy: Policy) -> list[RateRule[Any]]:
    """The policy's rules on an agent's rate. Where it has none of a kind, one is added that only alerts."""
    rules = [rule for rule in policy.rules.values() if isinstance(rule, RateRule) and rule.scope == "agent"]
    missing = [kind for kind in (Ewma, Cusum) if not any(isinstance(rule, kind) for rule in rules)]
    return [*rules, *(kind(name=unused_name("spike" if kind is Ewma else "drift", policy.rules)) for kind in missing)]


def _is_for_all(rule: RateRule[Any]) -> bool:
    return rule.agents == ("*",) and not rule.except_agents
