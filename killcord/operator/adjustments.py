"""Closing a breaker and moving a baseline."""

from killcord.operator.operator import Operator
from killcord.records.control import Rebase, Reset


def reset(operator: Operator, agent: str, *, reason: str, breaker: str | None = None) -> Reset:
    """Close one of an agent's breakers, or all. A limit's window is not refilled."""
    order = operator.order(Reset, agent=agent, breaker=breaker, reason=reason)
    operator.send_and_wait(order)
    return order


def rebase(
    operator: Operator, agent: str, *, reason: str, rule: str | None = None, per_minute: float | None = None
) -> Rebase:
    """Move one statistical rule's baseline, or all of them: to a rate, or to whatever the agent does next."""
    order = operator.order(Rebase, agent=agent, rule=rule, per_minute=per_minute, reason=reason)
    operator.send_and_wait(order)
    return order
