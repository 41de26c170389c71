"""The proxy for a client that starts it, and speaks on its standard input and output."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO, Final, Protocol

from killcord.adapters.mcp.gate import Gate
from killcord.adapters.mcp.messages import INVALID_REQUEST, MAX_MESSAGE_BYTES, TOO_LARGE, BadMessage, error

_LAST_CALLS_WAIT: Final = 2
"""How long a call that is still being judged may take once the client has hung up."""


class Upstream(Protocol):
    """The real server."""

    async def send(self, message: bytes) -> None:
        """Raises `BadMessage` for one that its transport cannot carry."""

    def messages(self) -> AsyncIterator[bytes]: ...

    async def hang_up(self) -> None:
        """Say that nothing more will be sent, and see to it that `messages` ends soon."""


async def relay(gate: Gate, server: Upstream, source: BinaryIO, sink: BinaryIO) -> None:
    """Returns when the server has ended, by itself or because the client has."""
    loop = asyncio.get_running_loop()
    # Threads work on pipes, files and terminals of every system. One writer keeps the lines whole and in order.
    writer = ThreadPoolExecutor(1)

    async def to_client(message: bytes) -> None:
        await loop.run_in_executor(writer, _write_line, sink, message)

    async def judge(line: bytes) -> None:
        if answer := await _pass_on(line, gate, server):
            await to_client(answer)

    async def follow_client() -> None:
        async for line in _lines(source):
            too_large = len(line) > MAX_MESSAGE_BYTES
            start(to_client(error(None, INVALID_REQUEST, TOO_LARGE)) if too_large else judge(line))
        if others := tasks - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_LAST_CALLS_WAIT)
        for task in others:
            task.cancel()
        await server.hang_up()

    def start(work: Coroutine[Any, Any, None]) -> None:
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.discard)

    tasks: set[asyncio.Task[None]] = set()
    start(follow_client())
    try:
        async for message in server.messages():
            gate.from_server(message)
            await to_client(message)
        gate.close("the server ended")
    finally:
        gate.close()
        for task in tasks:
            task.cancel()
        writer.shutdown(wait=False, cancel_futures=True)


async def _pass_on(line: bytes, gate: Gate, server: Upstream) -> bytes | None:
    """Returns the proxy's own answer to a message that goes no further."""
    decision = await gate.from_client(line)
    if decision.forward is None:
        return decision.answer
    try:
        await server.send(decision.forward)
    except BadMessage as bad:
        gate.give_up(decision.call, str(bad))
        return bad.answer
    return None


async def _lines(source: BinaryIO) -> AsyncIterator[bytes]:
    """Of a line that is too long, only the start is given."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes](1)

    def read() -> None:
        with suppress(RuntimeError, CancelledError):  # the loop has ended
            line = b"\n"
            while line:
                line = rest = source.readline(MAX_MESSAGE_BYTES + 1)
                while len(rest) > MAX_MESSAGE_BYTES and not rest.endswith(b"\n"):
                    rest = source.readline(MAX_MESSAGE_BYTES + 1)
                asyncio.run_coroutine_threadsafe(lines.put(line), loop).result()

    threading.Thread(target=read, name="killcord-stdin", daemon=True).start()
    while line := await lines.get():
        if not line.isspace():
            yield line


def _write_line(sink: BinaryIO, message: bytes) -> None:
    sink.write(message.rstrip(b"\r\n") + b"\n")
    sink.flush()
