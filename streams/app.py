"""The Faust app: one agent that hands each batch of events to its partition's owner.

Faust runs the group, shares out the partitions and streams the batches. Its tables are not used, as nothing stops a
former owner from writing to their changelog, and their recovery can skip events.
"""

import asyncio
from collections.abc import AsyncIterable, Iterable
from typing import Any, cast

import faust
from faust.app.base import BootStrategy
from faust.types import TP, TransportT
from mode import ServiceT

from killcord.log.protocol import Topic
from killcord.streams.driver import FAUST_LOG, BatchTransport, Fetch
from killcord.streams.owners import Owners
from killcord.streams.pacing import paced
from killcord.streams.settings import KafkaSettings


class _WithoutTables(BootStrategy):
    enable_kafka_producer = False
    enable_web = False

    def tables(self) -> Iterable[ServiceT]:
        """Table recovery is what would start the fetcher and open the streams."""
        app = cast(Any, self.app)
        app.tables._tables_registered.set()
        app.flow_control.resume()
        return [app._fetcher]


class _AsFetched(faust.Schema[None, Fetch]):
    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class MonitorApp(faust.App):
    BootStrategy = _WithoutTables
    logger = FAUST_LOG

    def __init__(self, kafka: KafkaSettings, owners: Owners, *, session_timeout: float) -> None:
        self.kafka, self.owners = kafka, owners
        super().__init__(
            kafka.group,
            broker=[f"kafka://{server}" for server in kafka.servers],
            broker_session_timeout=session_timeout,
            stream_wait_empty=False,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            loop=asyncio.get_running_loop(),
        )
        self.agent(self.topic(kafka.topic(Topic.EVENTS), schema=_AsFetched(), acks=False), name="judge")(self.judge)

    async def judge(self, fetches: AsyncIterable[Fetch]) -> None:
        async for fetch in fetches:
            fetch.taken.set()
            try:
                async for batch in paced(fetch.batches):
                    self.owners.judge(batch.partition, batch.start, batch.entries, batch.end)
            finally:
                fetch.judged.set()

    async def crash(self, reason: BaseException) -> None:
        self.owners.fail(reason)
        await super().crash(reason)

    async def _on_partitions_revoked(self, revoked: set[TP]) -> None:
        await self.owners.hand_over()

    async def _on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        await self.topics.on_partitions_assigned(assigned)
        count = self.consumer.topic_partitions(self.kafka.topic(Topic.EVENTS))
        await self.owners.assign({place.partition for place in assigned}, count)
        self.rebalancing = False

    def _new_transport(self) -> TransportT:
        return BatchTransport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """A worker keeps nothing on disk."""
