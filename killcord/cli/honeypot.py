"""`killcord honeypot`."""

import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from killcord.cli.options import Url
from killcord.cli.terminal import complain
from killcord.connect import chosen_url


def honeypot(
    evidence: Annotated[Path, typer.Option(help="The file to append to, or - for stdout.")] = Path("evidence.jsonl"),
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535, help="For both TCP and UDP.")] = 7419,
    max_megabytes: Annotated[int, typer.Option(min=1, help="The size at which the file takes no more.")] = 1000,
    url: Url = None,
) -> None:
    """Record what quarantined agents try to send.

    HTTP requests get a 503. Every DNS name but the monitor's gets a false address. Nothing is forwarded.

    Examples:

      killcord honeypot --evidence /var/log/killcord/evidence.jsonl

      killcord honeypot --host 0.0.0.0 --evidence -
    """
    import asyncio

    from killcord.enforce.addresses import monitor_addresses, resolve
    from killcord.enforce.evidence import Evidence
    from killcord.enforce.honeypot import Honeypot

    names = {name: [it.address for it in resolve(name, 0)] for name, _ in monitor_addresses(chosen_url(url))}

    async def serve(record: Evidence) -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        async with Honeypot(record, names).listening(host, port):
            complain(f"the honeypot is listening on {host}:{port}, and writes to {evidence}")
            await stopping.wait()

    with closing(Evidence(None if evidence == Path("-") else evidence, max_megabytes * 1_000_000)) as record:
        asyncio.run(serve(record))
