"""A supervisor's signed word on what it did about a kill."""

import logging
import os
import socket
import time
from collections import deque
from collections.abc import Iterable
from typing import Final

from killcord.log.protocol import LogUnavailable
from killcord.operator import Operator
from killcord.records.control import Enforcement, Kill

_MAX_UNSENT: Final = 1000
_PATIENCE: Final = 10
_log: Final = logging.getLogger("killcord")


class Reports:
    """They wait here while the log is out of reach. Without an operator to sign them, none is ever sent."""

    def __init__(self, agent: str, operator: Operator | None) -> None:
        self._agent, self._operator = agent, operator
        self._by = f"run:{socket.gethostname()}:{os.getpid()}"
        self._unsent: deque[Enforcement] = deque(maxlen=_MAX_UNSENT)

    def add(self, kills: Iterable[Kill], action: str, reason: str) -> None:
        for kill in kills:
            if self._operator is None:
                _log.warning("there is no enforcer.key in KILLCORD_HOME, so %s cannot be confirmed", kill.id)
            else:
                fields = {"agent": self._agent, "kill": kill.id, "action": action, "reason": reason}
                self._unsent.append(self._operator.order(Enforcement, by=self._by, **fields))

    def send(self) -> LogUnavailable | None:
        try:
            while self._operator and self._unsent:
                self._operator.send(self._unsent[0])
                self._unsent.popleft()
        except LogUnavailable as error:
            return error
        return None

    def finish(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while error := self.send():
            if time.monotonic() > deadline:
                _log.error("%s could not be confirmed: %s", self._unsent[-1].kill, error)
                return
            time.sleep(0.5)
