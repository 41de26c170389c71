"""killcord drill"""

import os
from contextlib import closing
from typing import Annotated

import typer

from killcord.cli.alerts import say_json
from killcord.cli.options import AsJson, Url
from killcord.cli.terminal import say


def drill(
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds after which a stage has failed.")] = 30,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Kill and revive a probe agent through the live system, and report the time. No other agent is touched.

    Examples:
      killcord drill
      killcord drill --timeout 5 --json
    """
    from killcord.guard import Guard
    from killcord.home import Home
    from killcord.operator import Operator, keys
    from killcord.operator.drill import drill as run_drill
    from killcord.operator.probe import PROBE_AGENT

    home, operator = Home(), Operator.connect(url)
    can_enroll = os.access(home.identity_key_file, os.R_OK)
    credential = keys.enroll(home, PROBE_AGENT).token if can_enroll else None
    with closing(operator.log), Guard(PROBE_AGENT, url=url, credential=credential, fail_open=False) as guard:
        result = run_drill(operator, guard, timeout=timeout)
    if as_json:
        say_json(result.model_dump())
        return
    say(f"Killed {PROBE_AGENT} ({result.kill}):")
    say(f"  its guard refused calls after    {result.stopped * 1000:6.0f} ms")
    say(f"  the alert was out after          {result.alerted * 1000:6.0f} ms")
    say(f"  the kill was confirmed after     {result.confirmed * 1000:6.0f} ms")
    say("Revived it:")
    say(f"  it made a call again after       {result.resumed * 1000:6.0f} ms")
    say("The drill passed.")
