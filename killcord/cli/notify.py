"""killcord notify"""

import logging
import os
import signal
from contextlib import closing, suppress
from typing import Annotated

import typer

from killcord.cli.alerts import Agents, LeastSeverity, Responses, Rules
from killcord.cli.options import Url, moment
from killcord.cli.terminal import complain
from killcord.errors import KillcordError


def notify(
    webhook: Annotated[
        list[str] | None,
        typer.Option(envvar="KILLCORD_WEBHOOK_URL", help="An address to post to, signed with KILLCORD_WEBHOOK_SECRET."),
    ] = None,
    slack: Annotated[
        list[str] | None, typer.Option(envvar="KILLCORD_SLACK_URL", help="The address of a Slack incoming webhook.")
    ] = None,
    alertmanager: Annotated[
        list[str] | None, typer.Option(envvar="KILLCORD_ALERTMANAGER_URL", help="The address of an Alertmanager.")
    ] = None,
    agent: Agents = None,
    rule: Rules = None,
    response: Responses = None,
    severity: LeastSeverity = "info",
    since: Annotated[str, typer.Option(help="Where a new receiver starts: a time, or how long ago.")] = "1h",
    group: Annotated[str, typer.Option(help="The name under which each receiver's place is kept.")] = "notify",
    quiet: Annotated[
        float, typer.Option("--gather", min=0, max=600, help="Send once no alert has come for this many seconds.")
    ] = 2,
    url: Url = None,
) -> None:
    """Deliver alerts to webhooks, Slack and Alertmanager, at least once. Each kind may be repeated.

    Examples:
      killcord notify --alertmanager http://127.0.0.1:9093
      KILLCORD_SLACK_URL=https://hooks.slack.com/services/... killcord notify --severity warning
      KILLCORD_WEBHOOK_SECRET=whsec_... killcord notify --webhook https://example.com/killcord
    """
    from killcord.alerts import Filter
    from killcord.alerts.alertmanager import Alertmanager
    from killcord.alerts.notifier import Notifier
    from killcord.alerts.slack import Slack
    from killcord.alerts.webhook import Webhook
    from killcord.operator import connect_to_read

    webhooks = [Webhook(address, os.environ.get("KILLCORD_WEBHOOK_SECRET", "")) for address in webhook or ()]
    named = [*webhooks, *map(Slack, slack or ()), *map(Alertmanager, alertmanager or ())]
    receivers = list({receiver.id: receiver for receiver in named}.values())
    if not receivers:
        raise KillcordError("there is nobody to notify; give --webhook, --slack or --alertmanager")
    only, start = Filter.of(agents=agent, rules=rule, responses=response, severity=severity), moment(since)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("killcord").setLevel(logging.INFO)
    with closing(connect_to_read(url)) as log, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        complain(f"delivering alerts to {', '.join(map(str, receivers))}")
        Notifier(log=log, receivers=receivers, only=only, group=group, since=start, quiet=quiet).run()
