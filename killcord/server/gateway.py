"""What every route shares."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Final

from aiohttp import web

from killcord.log.partitions import partition_of
from killcord.log.protocol import Log, Record, Topic
from killcord.monitor import metrics
from killcord.records.signing import Trust
from killcord.records.status import DeadLetter
from killcord.records.wire import BadEvent, parse_event
from killcord.server.access import Access, Caller
from killcord.server.tail import Tail

MAX_EVENTS: Final = 10_000


class Gateway:
    def __init__(self, log: Log, trust: Trust, access: Access, is_healthy: Callable[[], bool]) -> None:
        self.log, self.trust, self.access, self.is_healthy = log, trust, access, is_healthy
        self.partitions = log.partitions()
        self.is_closing = False
        self._tails: dict[Topic, Tail] = {}
        self._opening = asyncio.Lock()

    async def lifetime(self, _app: web.Application) -> AsyncIterator[None]:
        control = await self.tail(Topic.CONTROL)
        with control.heard_by(self.access.follow_keys, [0]):
            self.access.follow_keys(self.log.read(Topic.CONTROL, {0: 0}))
            yield
        await asyncio.gather(*(tail.stop() for tail in self._tails.values()))

    async def tail(self, topic: Topic) -> Tail:
        async with self._opening:
            if topic not in self._tails:
                self._tails[topic] = await asyncio.to_thread(Tail, self.log, topic)
                self._tails[topic].start()
            return self._tails[topic]

    async def publish(self, events: Sequence[bytes], caller: Caller) -> dict[int, str]:
        """Append the sound events and dead-letter the rest. Returns the reason for each of those, by its index."""
        if len(events) > MAX_EVENTS:
            raise web.HTTPRequestEntityTooLarge(MAX_EVENTS, len(events), text=f"send at most {MAX_EVENTS:,} events")
        return await asyncio.to_thread(self._publish, events, caller)

    def _publish(self, events: Sequence[bytes], caller: Caller) -> dict[int, str]:
        records, reasons = [], {}
        for index, raw in enumerate(events):
            try:
                records.append(self._record(raw, caller))
            except BadEvent as error:
                metrics.REJECTED.labels("invalid").inc()
                reasons[index] = str(error)
                letter = DeadLetter.of(raw, str(error)).model_dump_json().encode()
                records.append(Record(Topic.DEAD_LETTERS, 0, b"gateway", letter))
        if records:
            self.log.append(records)
        return reasons

    def _record(self, raw: bytes, caller: Caller) -> Record:
        agent = parse_event(raw).agent
        if not caller.may_speak_for(agent):
            raise BadEvent(f"the request does not carry the credential of {agent!r}")
        proof = caller.credential.prove(raw) if caller.credential else None
        return Record(Topic.EVENTS, partition_of(agent, self.partitions), agent.encode(), raw, proof)


GATEWAY: Final = web.AppKey("gateway", Gateway)
