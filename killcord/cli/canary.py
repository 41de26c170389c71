"""`killcord canary`: make decoys, and list them."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from killcord.cli.options import POLICY_FILE, AsJson, PolicyName, chosen_policy
from killcord.cli.terminal import complain, console, printable, say
from killcord.decoys.kinds import Kind, Setting
from killcord.decoys.register import canaries_of, register
from killcord.errors import KillcordError
from killcord.policy import Policy

app: Final = typer.Typer(no_args_is_help=True)


@app.callback()
def canary() -> None:
    """Make decoys that no honest work touches, and list them.

    Examples:
      killcord canary new cloud-key
      killcord canary list
    """


@app.command()
def new(
    kind: Annotated[Kind, typer.Argument(help="What to make.")],
    path: Annotated[str | None, typer.Option(help="For a file: where to write it, or in which folder.")] = None,
    domain: Annotated[str | None, typer.Option(help="A domain of your own, for addresses and links.")] = None,
    planted: Annotated[str | None, typer.Option(help='Where it will be, for findings: "in table users".')] = None,
    count: Annotated[int, typer.Option(min=1, max=1000, help="How many to make.")] = 1,
    rule: Annotated[str, typer.Option(help="The canary rule to add it to, which is made if need be.")] = "decoys",
    policy: Annotated[Path, typer.Option(envvar="KILLCORD_POLICY", help="The policy file to change.")] = POLICY_FILE,
    as_json: AsJson = False,
) -> None:
    """Make a decoy, register it in the policy file, and print what to plant.

    Examples:
      killcord canary new cloud-key
      killcord canary new file --path ~/.aws/credentials.bak
      killcord canary new row --domain example.com --planted "in table customers"
      killcord canary new link > link.html
    """
    if path and kind is not Kind.FILE:
        raise KillcordError(f"--path is for a file; say where a {kind} will be with --planted")
    if domain and not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63}){0,8}", domain):
        raise KillcordError(f"{domain!r:.60} is not a domain; write one such as example.com")
    setting = Setting(domain=domain, path=Path(path or ""))
    # A decoy file under the folder's name would make every later mention of that folder an offence.
    if path and path.endswith(("/", "\\")) and not setting.path.expanduser().is_dir():
        raise KillcordError(f"there is no folder {path}; make it first, or give --path the name of a file")
    done = register(policy, kind, setting, rule=rule, planted=planted, count=count)
    for name, made in done.decoys.items():
        if as_json:
            about = {"name": name, "kind": kind, "rule": rule, "planted": made.decoy.planted, "content": made.content}
            print(json.dumps(about | {"values": made.decoy.secrets, "path": made.path and str(made.path)}))
        else:
            print(made.path or made.content)
    what = name if count == 1 else f"{count:,} decoys"
    for line in (
        f'Added {what} to the rule "{rule}" in {policy}. Its response is {done.rule.then}.',
        made.advice,
        "A running monitor learns of it from: killcord policy apply. Keep the policy file where agents cannot read it.",
    ):
        print(printable(line), file=sys.stderr)
    if done.policy.privacy.secrets or done.policy.privacy.args:
        complain("this policy's `privacy` hides values from the monitor, which cannot see a decoy among them")


@app.command("list")
def list_decoys(policy: PolicyName = None, as_json: AsJson = False) -> None:
    """Show each decoy and where it is planted, without its value.

    Examples:
      killcord canary list
      killcord canary list --policy browser --json
    """
    from rich.table import Table

    rows = list(_rows(chosen_policy(policy)))
    if as_json:
        for row in rows:
            print(json.dumps(row))
    elif rows:
        table = Table(box=None, pad_edge=False)
        for heading in rows[0]:
            table.add_column(heading.replace("_", " "), overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row.values()))
        console().print(table)
    else:
        say("The policy has no decoys. Make one with: killcord canary new cloud-key")


def _rows(policy: Policy) -> Iterator[dict[str, Any]]:
    for rule in canaries_of(policy).values():
        for name, planted, _, _, when_read in rule.baits:
            yield {"name": name, "rule": rule.name, "then": rule.then, "when_read": when_read, "planted": planted}
