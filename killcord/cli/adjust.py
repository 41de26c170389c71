"""killcord reset and killcord rebase"""

from contextlib import closing
from typing import Annotated

import typer

from killcord.cli.options import Reason, Url
from killcord.cli.terminal import say

Agent = Annotated[str, typer.Argument(help="The agent's name.")]


def reset(
    agent: Agent,
    reason: Reason,
    breaker: Annotated[str | None, typer.Option(help="Its id. Without it: all of the agent's.")] = None,
    url: Url = None,
) -> None:
    """Close a breaker without waiting for its cool-down.

    Examples:
      killcord reset billing --reason "the search service is back"
      killcord reset billing --breaker b-41d07c2e9a6f3b58 --reason "a false alarm"
    """
    from killcord.operator import Operator, adjustments

    operator = Operator.connect(url)
    with closing(operator.log):
        adjustments.reset(operator, agent, breaker=breaker, reason=reason)
    say(f"Closed {breaker or 'every breaker'} of {agent}.")


def rebase(
    agent: Agent,
    reason: Reason,
    rule: Annotated[str | None, typer.Option(help="An ewma or cusum rule. Without it: all of them.")] = None,
    per_minute: Annotated[float | None, typer.Option(help="The new rate of calls. Without it: learnt again.")] = None,
    url: Url = None,
) -> None:
    """Move an agent's baseline, when its workload has changed for good.

    Examples:
      killcord rebase billing --reason "it now serves Europe too"
      killcord rebase billing --rule drift --per-minute 12 --reason "as measured in staging"
    """
    from killcord.operator import Operator, adjustments

    operator = Operator.connect(url)
    with closing(operator.log):
        adjustments.rebase(operator, agent, rule=rule, per_minute=per_minute, reason=reason)
    outcome = f"is now {per_minute:g} calls a minute" if per_minute else "will be learnt from what it does next"
    say(f"The baseline of {agent}{f' for {rule}' if rule else ''} {outcome}.")
