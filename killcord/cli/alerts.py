"""killcord alerts"""

import json
import logging
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from killcord.cli.options import AsJson, Url, moment
from killcord.cli.terminal import complain, say

Agents = Annotated[list[str] | None, typer.Option("--agent", help="Only this agent or glob. May be repeated.")]
Rules = Annotated[list[str] | None, typer.Option("--rule", help="Only this rule or glob. May be repeated.")]
Responses = Annotated[
    list[str] | None, typer.Option("--response", help="Only findings that led to this: kill, hold... May be repeated.")
]
LeastSeverity = Annotated[str, typer.Option("--severity", help="At least info, warning or critical.")]


def alerts(
    agent: Agents = None,
    rule: Rules = None,
    response: Responses = None,
    severity: LeastSeverity = "info",
    session: Annotated[str | None, typer.Option(help="Only this session.")] = None,
    since: Annotated[str | None, typer.Option(help="A time, or how long ago: 2026-03-02T09:00Z, 15m.")] = None,
    group: Annotated[str | None, typer.Option(help="Carry on from where this name last stopped.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more, through restarts.")] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show findings, and what has been resolved.

    Examples:
      killcord alerts --since 1h
      killcord alerts --follow --agent 'billing-*' --severity critical
      killcord alerts --follow --json --group archive >> alerts.jsonl
    """
    from killcord.alerts import Filter, Subscription, severity_of
    from killcord.alerts.wording import headline
    from killcord.cli.reach import reach_log

    only = Filter.of(agents=agent, rules=rule, responses=response, severity=severity, session=session)
    start, shown = None if since is None else moment(since), False
    logging.basicConfig(format="killcord: %(message)s")
    with closing(reach_log(url)) as log, suppress(KeyboardInterrupt):
        for alert in Subscription(log, only, since=start, group=group, follow=follow):
            shown = True
            if as_json:
                say_json(alert.model_dump(mode="json") | {"severity": severity_of(alert)})
            else:
                say(f"{clock(alert.ts)}  {severity_of(alert):8}  {alert.decision or alert.id}  {headline(alert)}")
    if not (shown or as_json or follow):
        complain("no alerts")


def clock(seconds: float | None) -> str:
    """
    >>> clock(1772442000.25)
    '2026-03-02T09:00:00Z'
    """
    from killcord.records.times import format_time

    return "-" if seconds is None else format_time(int(seconds))


def say_json(value: Any) -> None:
    """In ASCII, so that an agent's control characters stay escaped in a terminal too."""
    print(json.dumps(value), flush=True)
