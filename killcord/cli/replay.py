"""`killcord replay`."""

from pathlib import Path
from typing import Annotated

import typer

from killcord.cli.options import AsJson, PolicyName, chosen_policy
from killcord.cli.terminal import say
from killcord.engine.replay import Replay
from killcord.traces import read_events


def replay(
    files: list[Path],
    policy: PolicyName = None,
    as_json: AsJson = False,
    shadow: Annotated[bool, typer.Option("--shadow", help="Enforce nothing.")] = False,
) -> None:
    """Show what a policy would have done to recorded traffic."""
    run = Replay(chosen_policy(policy), shadow=shadow)
    for event in read_events(files):
        for finding in run.feed(event):
            if as_json:
                print(finding.model_dump_json())
            else:
                say(f"{finding.agent} call {finding.call}: {finding.response} by {finding.rule}: {finding.message}")
