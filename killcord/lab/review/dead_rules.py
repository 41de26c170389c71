"""Rules that can never match, whatever the traffic."""

import re
from collections.abc import Iterator
from math import ceil
from typing import Any, Final

from killcord.detectors.canary import Canary
from killcord.detectors.taint import Taint
from killcord.lab.review.gaps import Gap
from killcord.lab.review.reach import agent_globs, applies_to, blocks, includes
from killcord.limits.deny import Deny
from killcord.limits.limit import Limit
from killcord.policy import Policy
from killcord.records.times import format_duration
from killcord.rule import Rule
from killcord.traces.arguments import argument_names

# A value may hold a pipe, a brace or a backslash in earnest. A name hardly can.
_REGEX_VALUE: Final = re.compile(r"\A\^|\A\(\?i\)|\A\.\*.+\.\*\Z|\\s[+*]")
_REGEX_NAME: Final = re.compile(r"\A\^|\A\.\*|\$\Z|\.\+|\\[dsw.]|[|,]")


def dead_rules(policy: Policy) -> Iterator[Gap]:
    groups = agent_globs(policy)
    for rule in policy.rules.values():
        for problem, fix in _mistakes(rule):
            yield Gap("never-matches", f"The rule {rule.name} {problem}.", fix, serious=True, rule=rule.name)
        if isinstance(rule, Limit) and rule.sum is None and (tighter := _tighter(rule, policy, groups)):
            problem = (
                f"The limit {rule.name} is never reached, since {tighter.name} allows only "
                f"{tighter.max:,.15g} per {format_duration(tighter.per)}."
            )
            fix = f"Lower its max. If it is meant to replace {tighter.name}, give it that name or use `except_agents`."
            yield Gap("never-matches", problem, fix, rule=rule.name)


def tool_globs(rule: Rule[Any]) -> dict[str, tuple[str, ...]]:
    """The settings that name tools. A rule fires only if each of them matches some call."""
    return {"sources": rule.sources, "sinks": rule.sinks} if isinstance(rule, Taint) else {"tools": rule.tools}


def _mistakes(rule: Rule[Any]) -> Iterator[tuple[str, str]]:
    if not any(applies_to(rule, agents) for agents in rule.agents):
        yield "leaves out all of its own agents", "Narrow its `except_agents`."
    if isinstance(rule, Taint) and all(includes(rule.trusted_tools, tools) for tools in rule.sources):
        yield "trusts every one of its sources", "Narrow its `trusted_tools`."
    for name in argument_names(rule):
        if "*" in name or "?" in name:
            yield f"looks for an argument that is really called {name}", "Write each name out: it is not a pattern."
    as_globs = "Write a list of globs, in which * is any text and the whole name or value must match."
    for setting, globs in {"agents": rule.agents, **tool_globs(rule)}.items():
        for glob in filter(_REGEX_NAME.search, globs):
            yield f"has {glob!r} in {setting}, which reads as a regular expression or a list", as_globs
    for name, globs in rule.args.items() if isinstance(rule, Deny) else ():
        for glob in filter(_REGEX_VALUE.search, globs):
            yield f"has {glob!r} for {name}, which reads as a regular expression", as_globs
    if isinstance(rule, Canary) and any(map(_REGEX_VALUE.search, rule.paths)):
        yield "has a path that reads as a regular expression", as_globs


def _tighter(rule: Limit, policy: Policy, groups: list[str]) -> Limit | None:
    """Another limit that stops every call before this one could object. A held call may be approved, and run."""
    for other in policy.rules.values():
        if (
            isinstance(other, Limit)
            and other.sum is None
            and other.max * ceil(rule.per / other.per) < rule.max
            and blocks(other)
            and other.then != "hold"
            and other.scope in ("agent", rule.scope)
            and all(includes(other.tools, tools) for tools in rule.tools)
            and all(applies_to(other, agents) for agents in groups if applies_to(rule, agents))
        ):
            return other
    return None
