"""One reader of a topic's end, shared by every client that follows it."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Final

from killcord.log.protocol import Entry, Log, LogUnavailable, Topic

Listener = Callable[[list[Entry]], None]

_log: Final = logging.getLogger("killcord")


class Tail:
    """Listeners are called on the event loop, and hear everything from `positions` on."""

    def __init__(self, log: Log, topic: Topic) -> None:
        self.positions = log.offsets(topic)
        self._log, self._topic = log, topic
        self._listeners: dict[int, set[Listener]] = {partition: set() for partition in self.positions}
        self._stopping = threading.Event()

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, args=[loop], name=f"killcord-{self._topic}", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        self._stopping.set()
        await asyncio.to_thread(self._thread.join, 2)

    @contextmanager
    def heard_by(self, listener: Listener, partitions: Iterable[int]) -> Iterator[None]:
        audiences = [self._listeners[partition] for partition in partitions]
        for audience in audiences:
            audience.add(listener)
        try:
            yield
        finally:
            for audience in audiences:
                audience.discard(listener)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        positions, connected = dict(self.positions), True
        while not self._stopping.is_set():
            try:
                with closing(self._log.follow(self._topic, dict(positions))) as batches:
                    while not self._stopping.is_set():
                        batch, connected = next(batches), True
                        if batch:
                            positions |= {entry.partition: entry.offset + 1 for entry in batch}
                            loop.call_soon_threadsafe(self._spread, batch)
            except LogUnavailable as error:
                if connected:
                    _log.warning("Cannot follow the %s topic: %s", self._topic, error)
                connected = False
                self._stopping.wait(1)

    def _spread(self, batch: list[Entry]) -> None:
        by_partition: dict[int, list[Entry]] = {}
        for entry in batch:
            by_partition.setdefault(entry.partition, []).append(entry)
        for partition, entries in by_partition.items():
            self.positions[partition] = entries[-1].offset + 1
            for listener in list(self._listeners[partition]):
                listener(entries)
