"""What each rule needs of the arguments that a trace recorded."""

from typing import Any

from killcord.detectors.canary import Canary
from killcord.detectors.repeat import Repeat
from killcord.detectors.taint import Taint
from killcord.limits.deny import ANY_ARGUMENT, Deny
from killcord.limits.limit import Limit
from killcord.rule import Rule


def argument_names(rule: Rule[Any]) -> tuple[str, ...]:
    """The arguments that it looks up by name."""
    if isinstance(rule, Deny | Taint):
        return tuple(name for name in rule.args if name != ANY_ARGUMENT)
    if isinstance(rule, Limit) and rule.sum and rule.sum != "cost":
        return (rule.sum.removeprefix("args."),)
    return ()


def needs_arguments(rule: Rule[Any]) -> bool:
    """Whether it lets a call pass for want of them. A taint rule objects instead."""
    if isinstance(rule, Limit):
        return bool(argument_names(rule))
    return bool(rule.args) if isinstance(rule, Deny) else isinstance(rule, Repeat | Canary)
