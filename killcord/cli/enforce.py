"""`killcord enforce`."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from killcord.cli.options import Url
from killcord.cli.terminal import say
from killcord.connect import connect
from killcord.errors import KillcordError
from killcord.home import Home
from killcord.operator import Operator

if TYPE_CHECKING:
    from killcord.enforce.target import Target


def enforce(
    kubernetes: Annotated[bool, typer.Option("--kubernetes", help="Act on pods labelled killcord/agent.")] = False,
    namespace: Annotated[list[str] | None, typer.Option(help="Only this namespace. May be repeated.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(envvar="KUBECONFIG", help="Not needed inside a pod.")] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig's context.")] = None,
    commands: Annotated[Path | None, typer.Option(help="Act through the shell commands in this YAML file.")] = None,
    name: Annotated[
        str | None, typer.Option(help="Tells this enforcer's reports from others'. Keep it across restarts.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Carry out what is in force now, and exit.")] = False,
    patience: Annotated[float, typer.Option(min=0, help="Seconds until what is unverified counts as failed.")] = 60,
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65_535, help="Serve Prometheus metrics.")] = None,
    host: Annotated[str, typer.Option(help="The address to serve metrics on.")] = "127.0.0.1",
    url: Url = None,
) -> None:
    """Carry out kills and revives on Kubernetes, or through commands of your own.

    Each is checked afterwards, and the result goes on the audit trail.

    Examples:

      killcord enforce --kubernetes --namespace agents

      killcord enforce --commands deploy/enforcers/docker.yaml --dry-run --once
    """
    from killcord.enforce.enforcer import Enforcer
    from killcord.enforce.journal import Journal
    from killcord.enforce.loop import enforce_until, serve_metrics, settle

    if kubernetes == (commands is not None):
        raise KillcordError("choose what to act on: either --kubernetes or --commands FILE")
    if commands and (namespace or context):
        raise KillcordError("--namespace and --context are for --kubernetes; --commands acts on all that it lists")
    target = _commands(commands, name) if commands else _kubernetes(kubeconfig, context, namespace or [], name)
    trust, signer = Home().trust(), Home().enforcer_signer()
    with narrated(say), closing(connect(url, signer)) as log:
        operator = None if dry_run else Operator(log, trust, signer)
        with closing(Enforcer(target, Journal(log, trust, target.name), operator, patience=patience)) as enforcer:
            if once:
                settle(enforcer)
                return
            if metrics_port:
                serve_metrics(host, metrics_port)
            stopping = _set_on_signal()
            say(f"{'Watching' if dry_run else 'Enforcing'} kills as {target.name}. Ctrl-C stops.")
            enforce_until(stopping, enforcer, log)


@contextmanager
def narrated(show: Callable[[str], None]) -> Iterator[None]:
    """Show what killcord logs through `say` or `complain`, since it may quote an agent."""

    class Narrator(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):  # a closed terminal must not get in the way of a kill
                show(record.getMessage())

    logger, narrator = logging.getLogger("killcord"), Narrator()
    level = logger.level
    logger.addHandler(narrator)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(narrator)
        logger.setLevel(level)


def _commands(path: Path, name: str | None) -> "Target":
    from killcord.enforce.commands import CommandFile, Commands

    return Commands(CommandFile.read(path), name)


def _kubernetes(kubeconfig: str | None, context: str | None, namespaces: list[str], name: str | None) -> "Target":
    from killcord.enforce.cluster import Cluster
    from killcord.enforce.kubernetes import Kubernetes

    return Kubernetes(Cluster(kubeconfig, context), namespaces, name)


def _set_on_signal() -> threading.Event:
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    return stopping
