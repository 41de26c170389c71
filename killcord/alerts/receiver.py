"""What every kind of receiver is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from killcord.alerts.delivery import Endpoint, Post
from killcord.records.findings import Alert
from killcord.records.payloads import digest_of


class Receiver(ABC):
    kind: ClassVar[str]
    capacity: ClassVar[int]
    """The most alerts in one message."""
    remind_every: ClassVar[float | None] = None
    """Seconds, for a receiver that forgets an alert unless it is told again."""

    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(url)

    def __str__(self) -> str:
        return f"{self.kind} at {self.endpoint.host}"

    @property
    def id(self) -> str:
        """Names its place in the alerts topic, without giving its address away."""
        return f"{self.kind}-{digest_of(self.endpoint.url)[:16]}"

    @abstractmethod
    def compose(self, alerts: Sequence[Alert], now: float) -> Post: ...

    def note(self, delivered: Iterable[Alert]) -> None:  # noqa: B027
        """For one that needs reminders: these have been sent, in this run or an earlier one."""

    def reminders(self, now: float) -> Sequence[Alert]:
        return ()
