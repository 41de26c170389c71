"""A Faust agent that does nothing, and does not even parse."""

import sys
from collections.abc import AsyncIterable

import faust

server, topic, group = sys.argv[1:]
app = faust.App(group, broker=f"kafka://{server}", web_enabled=False, topic_disable_leader=True)


@app.agent(app.topic(topic, key_serializer="raw", value_serializer="raw"))
async def drain(events: AsyncIterable[bytes]) -> None:
    async for _ in events:
        pass


faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()
