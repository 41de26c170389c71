"""What becomes of a record that the monitor turns away."""

from typing import Final

from killcord.log.protocol import Entry, Record, Topic
from killcord.monitor import metrics
from killcord.monitor.allowance import Allowance
from killcord.records.findings import Finding
from killcord.records.payloads import digest_of
from killcord.records.status import DeadLetter

_DEAD_LETTERS_PER_SECOND: Final = 1000
_COMPLAINT_INTERVAL: Final = 600


class Rejected(Exception):
    def __init__(self, cause: str, reason: str, agent: str | None = None) -> None:
        self.cause, self.reason, self.agent = cause, reason, agent


class Rejections:
    def __init__(self, deployment: str, partition: int, complained: dict[str, int]) -> None:
        self._deployment, self._partition, self.complained = deployment, partition, complained
        self._letters = Allowance(_DEAD_LETTERS_PER_SECOND)

    def letter(self, entry: Entry, rejected: Rejected) -> list[Record]:
        """Its dead letter, unless there is a flood of them."""
        metrics.REJECTED.labels(rejected.cause).inc()
        if not self._letters.take(rejected.cause, entry.ts):
            return []
        letter = DeadLetter.of(entry.value, rejected.reason, self._partition, entry.offset).model_dump_json()
        return [Record(Topic.DEAD_LETTERS, self._partition, entry.key[:1024], letter.encode())]

    def complaint(self, entry: Entry, rejected: Rejected) -> list[Finding]:
        """Each cause raises an alert now and then, since an agent is going unwatched."""
        interval = int(entry.ts // _COMPLAINT_INTERVAL)
        if rejected.cause == "invalid" or self.complained.get(rejected.cause) == interval:
            return []
        self.complained[rejected.cause] = interval
        finding = Finding(
            id=f"f-{digest_of(self._deployment, self._partition, rejected.cause, interval)[:16]}",
            agent=rejected.agent or "(unknown)",
            ts=entry.ts,
            rule="monitor",
            kind="rejected",
            response="alert",
            message=f"a record was turned away: {rejected.reason}",
            evidence={"partition": self._partition, "offset": entry.offset},
        )
        return [finding]
