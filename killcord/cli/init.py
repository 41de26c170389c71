"""`killcord init`."""

import shlex
from pathlib import Path
from typing import Annotated, Final

import typer

from killcord.cli.keys import new_passphrase
from killcord.cli.options import POLICY_FILE
from killcord.cli.terminal import say
from killcord.errors import KillcordError
from killcord.home import Home
from killcord.policy import preset_names

_POLICY: Final = """\
# See all that it inherits with: killcord policy check
version: 1
extends: {preset}

# To see what would be stopped before anything is:
# mode: shadow

# A rule here replaces the preset's rule of the same name, and `name: null` removes one.
rules:
  # calls: {{kind: limit, max: 200, per: 10m, then: kill}}
  # budget: {{kind: limit, sum: cost, max: 20, per: 1d, then: kill}}
  # secrets-mailbox: {{kind: deny, tools: [send_email], args: {{to: "secrets@*"}}, then: kill}}
"""


def init(
    preset: Annotated[str, typer.Option(help="The preset that the policy extends.")] = "default",
    passphrase: Annotated[bool, typer.Option("--passphrase", help="Protect the operator's key with one.")] = False,
    policy_file: Annotated[Path, typer.Option(help="Where to write the policy.")] = POLICY_FILE,
) -> None:
    """Write a policy here, and make a deployment's keys. Nothing that exists is replaced.

    The monitor's keys go under KILLCORD_HOME, and the operator's key in your config folder.

    Examples:
      killcord init
      KILLCORD_HOME=./staging killcord init --preset coding --passphrase
    """
    if preset not in preset_names():
        raise KillcordError(f"there is no preset {preset}; choose one of: {', '.join(preset_names())}")
    home = Home()
    if had_keys := home.exists:
        home.trust()
    if had_keys and passphrase:
        raise KillcordError(f"{home.path} has its keys already; protect yours with: killcord keys passphrase")
    secret = new_passphrase() if passphrase else None
    # The policy goes first: after a failure here, a second run would not say where the operator's key is.
    if not (had_policy := policy_file.is_file()):
        policy_file.write_text(_POLICY.format(preset=preset), encoding="utf-8")
    if not had_keys:
        home.init(passphrase=secret)
    say(f"{'Kept' if had_policy else 'Wrote'} the policy: {policy_file}")
    if had_policy and preset != "default":
        say(f"  To use the preset, put this line in it: extends: {preset}")
    say(f"{'Kept' if had_keys else 'Made'} the deployment's keys: {home.path}")
    say(f"  Agents need only {home.trust_file.name} from there.")
    if not had_keys:
        say(f"Made the operator's key: {home.operator_key_file}")
        say("  It alone can lift a kill. Back it up, and keep it where agents cannot read it.")
    say("Next: killcord serve" + ("" if policy_file == POLICY_FILE else f" --policy {shlex.quote(str(policy_file))}"))
