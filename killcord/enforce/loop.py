"""Deciding when an enforcer makes a pass: at once on a kill or a revive, and from time to time to undo drift."""

import logging
import queue
import threading
import time
from contextlib import closing, suppress
from typing import Final

from prometheus_client import CollectorRegistry, Gauge, start_http_server

from killcord.enforce.enforcer import Enforcer
from killcord.errors import KillcordError
from killcord.log.protocol import Entry, Log, LogUnavailable, Topic

_METRICS: Final = CollectorRegistry()
_LAST_PASS: Final = Gauge(
    "killcord_enforcer_pass_timestamp_seconds", "When a pass last ended with the log in reach.", registry=_METRICS
)
_FAILED: Final = Gauge(
    "killcord_enforcer_failed_agents", "Agents that could not be ended or restored.", registry=_METRICS
)

_WHILE_BUSY: Final = 0.25
_WHILE_NOTHING_IS_KILLED: Final = 30
_NEWS: Final = (b"kill/", b"revive/", b"relay/", b"key-change/")
_log: Final = logging.getLogger("killcord")


def serve_metrics(host: str, port: int) -> None:
    try:
        start_http_server(port, host, _METRICS)
    except OSError as error:
        raise KillcordError(f"cannot listen on {host}:{port} ({error.strerror}); change --metrics-port") from None


def settle(enforcer: Enforcer) -> None:
    """Make passes until all that is in force has been verified, or has failed."""
    enforcer.reconcile()
    while enforcer.busy:
        time.sleep(_WHILE_BUSY)
        enforcer.reconcile()
    if enforcer.failed:
        raise KillcordError(f"this could not be verified for {', '.join(enforcer.failed)}; see: killcord audit")


def enforce_until(stopping: threading.Event, enforcer: Enforcer, log: Log) -> None:
    """An outage of the log or the target ends nothing: the kills that are known stay enforced."""
    follower = _Follower(log, enforcer.journal.position, stopping)
    follower.start()
    due, problem = 0.0, ""
    while not stopping.is_set():
        if not follower.is_alive() and not stopping.is_set():
            raise KillcordError("the enforcer has stopped following the control topic")
        news = follower.take()
        enforcer.journal.read(news)
        if not news and time.monotonic() < due:
            continue
        try:
            enforcer.reconcile()
            problem = ""
        except KillcordError as error:
            if problem != str(error):
                _log.error("%s; trying again", error)
            problem = str(error)
        if not problem and follower.connected:
            _LAST_PASS.set_to_current_time()
        _FAILED.set(len(enforcer.failed))
        watchful = enforcer.retry if problem or enforcer.journal.any_kill else _WHILE_NOTHING_IS_KILLED
        due = time.monotonic() + (_WHILE_BUSY if enforcer.busy and not problem else watchful)


class _Follower(threading.Thread):
    def __init__(self, log: Log, position: dict[int, int], stopping: threading.Event) -> None:
        super().__init__(name="killcord-control", daemon=True)
        self.connected = True
        self._log, self._position, self._stopping = log, position, stopping
        self._news: queue.Queue[Entry] = queue.Queue(100_000)

    def take(self) -> list[Entry]:
        with suppress(queue.Empty):
            return [self._news.get(timeout=_WHILE_BUSY), *(self._news.get() for _ in range(self._news.qsize()))]
        return []

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._follow()
            except LogUnavailable as error:
                if self.connected and not self._stopping.is_set():
                    _log.error("%s", error)
                self.connected = False
                self._stopping.wait(1)

    def _follow(self) -> None:
        with closing(self._log.follow(Topic.CONTROL, dict(self._position))) as batches:
            while not self._stopping.is_set():
                for entry in next(batches):
                    self._position[entry.partition] = entry.offset + 1
                    if entry.key.startswith(_NEWS):
                        self._news.put(entry)
                self.connected = True
