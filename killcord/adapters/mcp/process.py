"""A server that the proxy starts."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Final

from killcord.adapters.mcp.messages import MAX_MESSAGE_BYTES, TOO_LARGE
from killcord.errors import KillcordError

_GRACE: Final = 2


class ServerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout
        self._signalled = False

    @property
    def exit_status(self) -> int:
        """As a shell would give it. A server that the proxy had to end has done nothing wrong."""
        status = 0 if self._signalled else self._process.returncode or 0
        return 128 - status if status < 0 else status

    async def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # it has ended, as `messages` is about to find
            self._stdin.write(message + b"\n")
            await self._stdin.drain()

    async def messages(self) -> AsyncIterator[bytes]:
        try:
            while line := await self._stdout.readline():
                yield line
        except ValueError:
            raise KillcordError(f"the server sent too much at once: {TOO_LARGE}") from None

    async def hang_up(self) -> None:
        """The protocol's order: close its input, then SIGTERM, then SIGKILL."""
        self._stdin.close()
        for stop in (self._process.terminate, self._process.kill):
            if await self._ends_in_time():
                break
            self._signalled = True
            with suppress(ProcessLookupError):
                stop()
        else:
            await self._ends_in_time()
        # A process that it left behind may hold the pipe open.
        self._stdout.feed_eof()

    def terminate(self) -> None:
        self._signalled = True
        with suppress(ProcessLookupError):
            self._process.terminate()

    async def _ends_in_time(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _GRACE)
        return self._process.returncode is not None


@asynccontextmanager
async def started(command: Sequence[str]) -> AsyncIterator[ServerProcess]:
    """It shares the proxy's standard error and environment, less killcord's own settings and credentials."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KILLCORD_")}
    pipe = asyncio.subprocess.PIPE
    server = ServerProcess(
        await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env=environment, limit=MAX_MESSAGE_BYTES
        )
    )
    try:
        yield server
    except BaseException:
        server.terminate()
        raise
    finally:
        await server.hang_up()
