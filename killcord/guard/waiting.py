"""A guard's one lock, and driving its decisions from a thread or an event loop."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from killcord.guard.admission import Wait

_Result = TypeVar("_Result")


class Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._sleepers: set[Callable[[], object]] = set()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def notify(self) -> None:
        self._changed.notify_all()
        for wake in self._sleepers:
            with suppress(RuntimeError):  # its loop has closed
                wake()

    def wait(self, wait: Wait) -> bool:
        with self._lock:
            return bool(self._changed.wait_for(wait.until, wait.seconds))

    def run(self, steps: Generator[Wait, None, _Result]) -> _Result:
        with self._lock:
            try:
                while True:
                    wait = next(steps)
                    self._changed.wait_for(wait.until, wait.seconds)
            except StopIteration as done:
                result: _Result = done.value
                return result
            finally:
                steps.close()

    async def run_async(self, steps: Generator[Wait, None, _Result]) -> _Result:
        try:
            while True:
                with self._lock:
                    wait = next(steps)
                await self._sleep(wait)
        except StopIteration as done:
            result: _Result = done.value
            return result
        finally:
            with self._lock:
                steps.close()

    async def _sleep(self, wait: Wait) -> None:
        import asyncio

        loop, woken, deadline = asyncio.get_running_loop(), asyncio.Event(), time.monotonic() + wait.seconds

        def wake() -> None:
            if wait.until():
                loop.call_soon_threadsafe(woken.set)

        with self._lock:
            if wait.until():
                return
            self._sleepers.add(wake)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), deadline - time.monotonic())
        finally:
            with self._lock:
                self._sleepers.discard(wake)
