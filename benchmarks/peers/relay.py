"""The first of two bare hops: read every event, and pass on those with one key, unparsed."""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def relay(server: str, topic: str, group: str, onward: str, key: str) -> None:
    consumer = AIOKafkaConsumer(topic, bootstrap_servers=server, group_id=group, auto_offset_reset="earliest")
    async with consumer, AIOKafkaProducer(bootstrap_servers=server, enable_idempotence=True) as producer:
        while True:
            for records in (await consumer.getmany(timeout_ms=200)).values():
                for record in records:
                    if record.key == key.encode():
                        await producer.send(onward, record.value, record.key, record.partition)


asyncio.run(relay(*sys.argv[1:]))
