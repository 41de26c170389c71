"""`killcord convert`."""

import json
import sys
from typing import Annotated

import typer

from killcord.cli.sources import Agent, Files, Format, Since, SourceUrl, Until, open_events
from killcord.records.events import Message
from killcord.records.wire import dump_event

Messages = Annotated[bool, typer.Option(help="Keep prompts and replies, which taint and canary rules read.")]


def convert(
    files: Files = None,
    messages: Messages = True,
    format: Format = None,
    agent: Agent = None,
    url: SourceUrl = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Print any trace that replay reads as killcord events, a line per call or message.

    \b
    Examples:
      killcord convert ~/.claude/projects > mine.jsonl
      killcord convert spans.json.gz --agent billing --no-messages
      killcord convert --since 2h --until 1h > incident.jsonl
    """
    to_terminal, write = sys.stdout.isatty(), sys.stdout.buffer.write
    with open_events(
        files, format=format, agent=agent, url=url, since=since, until=until, show_progress=not to_terminal
    ) as events:
        for event in events:
            if messages or not isinstance(event, Message):
                line = dump_event(event)
                # In ASCII, an agent's text has no control characters left for a terminal to obey.
                write((json.dumps(json.loads(line)).encode() if to_terminal else line) + b"\n")
    sys.stdout.buffer.flush()
