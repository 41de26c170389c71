"""Comparing what rules apply to, with no traffic to go by."""

import re
from collections.abc import Sequence
from typing import Any, Final

from killcord.policy import Policy
from killcord.records.events import MAX_NAME
from killcord.rule import Rule, matcher

_UNKNOWN: Final = "\0"
_WILDCARD: Final = re.compile(r"\*|\?|\[([^!])\]|\[!?\]?[^\]]*\]")


def includes(wide: Sequence[str], glob: str, *, ignore_case: bool = True) -> bool:
    """Whether one of the globs `wide` matches every name that `glob` does.

    >>> [includes([wide], "bot-*") for wide in ("*", "bot*", "bot-1*", "bot-?")]
    [True, True, False, False]
    """
    return glob in wide or bool(matcher(wide, ignore_case=ignore_case)(_witness(glob)))


def applies_to(rule: Rule[Any], agents: str) -> bool:
    """Whether it covers a glob's agents, apart from narrower exceptions. `agent_globs` lists those as well."""
    if agents in rule.except_agents:
        return False
    if agents in rule.agents:
        return not includes(rule.except_agents, agents, ignore_case=False)
    return bool(rule.covers(_witness(agents)))


def agent_globs(policy: Policy) -> list[str]:
    """Each set of agents that the policy treats in its own way."""
    named = (glob for rule in policy.rules.values() for glob in (*rule.agents, *rule.except_agents))
    return list(dict.fromkeys(["*", *named]))


def blocks(rule: Rule[Any]) -> bool:
    """A whole policy in shadow is one gap, and is not held against each of its rules."""
    return rule.then != "alert" and not rule.shadow


def _witness(glob: str) -> str:
    """A name with a character that no pattern spells out in place of each wildcard, so only a wildcard matches it."""
    return _WILDCARD.sub(lambda it: it[1] or _UNKNOWN * (MAX_NAME if it[0] == "*" else 1), glob)
