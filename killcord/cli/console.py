"""`killcord console`."""

import logging
import signal
import threading
from contextlib import closing
from typing import Annotated, Final

import typer

from killcord.cli.actions import LedgerName
from killcord.cli.options import Url
from killcord.cli.terminal import say

DEFAULT_PORT: Final = 7400


def console(
    port: Annotated[int, typer.Option(min=0, max=65_535, help="On loopback. 0 takes any that is free.")] = DEFAULT_PORT,
    ledger: LedgerName = None,
    url: Url = None,
) -> None:
    """Serve a live page of the fleet, on which you can kill, revive and approve. It needs an operator's key.

    Examples:
      killcord console
      killcord console --url kafka://broker:9092 --ledger postgresql://db/shop
    """
    from killcord.cli.reach import reach_operator
    from killcord.console import serving_console

    logging.basicConfig(format="killcord: %(message)s")
    operator, stopping = reach_operator(url), threading.Event()
    with closing(operator.log), serving_console(operator, port=port, ledger=ledger) as link:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        say(f"The console is at {link}")
        say(f"Whoever opens that link on this machine gives orders as {operator.name}, until you press Ctrl-C.")
        while not stopping.wait(0.5):  # on Windows, a wait with no end cannot be interrupted
            pass
