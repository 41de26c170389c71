"""`killcord replay`."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from killcord.cli.options import AsJson, PolicyName, chosen_policy
from killcord.cli.replay_summary import caveats, print_summary
from killcord.cli.sources import Agent, Files, Format, Since, SourceUrl, Until, open_events
from killcord.cli.terminal import complain
from killcord.engine.replay import Replay
from killcord.errors import KillcordError
from killcord.records.events import Event
from killcord.records.findings import Finding, Response
from killcord.traces.summary import Summary

Shadow = Annotated[bool, typer.Option("--shadow", help="Block nothing, so that every rule sees every call.")]
FailOn = Annotated[
    Response | None,
    typer.Option(
        "--fail-on",
        metavar="RESPONSE",
        help="Exit with 1 on this response or a graver one: alert, hold, refuse, open, stop, quarantine, kill.",
    ),
]
Through = Annotated[
    str | None,
    typer.Option("--through", metavar="URL", help="Judge in a Faust worker, on new topics at kafka://host:port."),
]


def replay(
    files: Files = None,
    policy: PolicyName = None,
    as_json: AsJson = False,
    shadow: Shadow = False,
    fail_on: FailOn = None,
    through: Through = None,
    format: Format = None,
    agent: Agent = None,
    url: SourceUrl = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Show what a policy would have done to recorded calls. No live agent is touched.

    \b
    Examples:
      killcord replay ~/.claude/projects --policy coding
      killcord replay calls.csv --agent billing --shadow --json
      killcord replay runs/ --policy killcord.yaml --fail-on stop
      killcord replay --url http://127.0.0.1:7410 --since 2h
    """
    if through is not None and not through.startswith("kafka://"):
        raise KillcordError(f"--through takes an address of the form kafka://host:port, not {through}")
    run, summary = Replay(chosen_policy(policy), shadow=shadow), Summary()
    streams_to_terminal = as_json and sys.stdout.isatty()
    with open_events(
        files, format=format, agent=agent, url=url, since=since, until=until, show_progress=not streams_to_terminal
    ) as events:
        for finding in _findings(summary.counting(events), run, through):
            summary.add(finding)
            if as_json:
                print(json.dumps(finding.model_dump(mode="json")), flush=True)

    for caveat in caveats(summary, run.policy):
        complain(f"warning: {caveat}")
    if not as_json:
        print_summary(summary, run, policy)
    if fail_on and not summary.calls:
        raise KillcordError("there were no tool calls, so --fail-on has nothing to judge")
    if fail_on and summary.reaches(fail_on):
        raise typer.Exit(1)


def _findings(events: Iterator[Event], run: Replay, through: str | None) -> Iterator[Finding]:
    if through:
        from killcord.streams.replay import replay_through

        yield from replay_through(through, events, run.policy)
        return
    feed = run.feed
    for event in events:
        if findings := feed(event):
            yield from findings
