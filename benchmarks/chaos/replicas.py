"""Many real guards of one agent. They are spread over processes, as hundreds in one would only fight for its lock."""

import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from killcord import Guard
from support.agent import attempt
from support.waiting import until

_PER_PROCESS = 30
_guards: dict[int, Guard] = {}  # in each child, by number


class Replicas(ExitStack):
    def start(self, agent: str, count: int, url: str, home: Path) -> "Replicas":
        self._count, self._hosts = count, []
        for first in range(0, count, _PER_PROCESS):
            host = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            self.callback(host.submit, _close)
            self._hosts.append(host)
            host.submit(_open, range(first, min(count, first + _PER_PROCESS)), agent, url, home).result()
        return self

    def call_in(self, sessions: Iterable[int], turn: int) -> Counter[str]:
        """One call in each session, through another guard on each turn. Returns once the log has them."""
        return sum(self._everywhere(_call_in, list(sessions), turn, self._count), Counter())

    def await_kill(self) -> None:
        self._everywhere(_await_kill)

    def _everywhere(self, job: Callable, *arguments: object) -> list:
        return [done.result() for done in [host.submit(job, *arguments) for host in self._hosts]]


def _open(numbers: range, agent: str, url: str, home: Path) -> None:
    _guards.update({number: Guard(agent, url=url, home=home) for number in numbers})
    until(lambda: all(guard.in_touch for guard in _guards.values()), "the guards to get a lease")


def _call_in(sessions: list[int], turn: int, count: int) -> Counter[str]:
    results: Counter[str] = Counter()
    for number, guard in _guards.items():
        for session in sessions:
            if (session + turn) % count == number:
                results[attempt(guard, "read", {"turn": turn}, f"page {turn}", session=f"session-{session}")] += 1
        until(guard.flush, "a guard to flush")
    return results


def _await_kill() -> None:
    until(lambda: all(guard.kills for guard in _guards.values()), "every guard to obey")


def _close() -> None:
    with ThreadPoolExecutor(_PER_PROCESS) as threads:
        list(threads.map(Guard.close, _guards.values()))
