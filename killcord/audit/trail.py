"""One partition's chain of decisions, checked link by link."""

from typing import NamedTuple

from killcord.log.protocol import Entry
from killcord.records.control import ControlRecord, Heartbeat, KeyChange, Link, Relay
from killcord.records.keyring import Keyring, Untrusted, parse_envelope
from killcord.records.signing import Envelope, PublicKey, Trust


class Checked(NamedTuple):
    link: Link
    ts: float
    """By the log's clock, so that an operator cannot backdate an order."""
    record: ControlRecord
    """The monitor's decision, or the order that it relayed."""
    signer: PublicKey
    envelope: Envelope
    refusal: str | None


class Trail:
    """Keys are learnt from the chain itself, so each record is held to the keys that were trusted in its day."""

    def __init__(self, partition: int, trust: Trust) -> None:
        self.partition = partition
        self.keyring = Keyring(trust)
        self.problems: list[str] = []
        self._forked = False
        self._links: dict[int, tuple[str, str]] = {}  # a link's digest, and the digest that it follows

    def __len__(self) -> int:
        return len(self._links)

    def add(self, entry: Entry) -> Checked | None:
        """None for a copy of a link, as a monitor writes after a crash, and for what is not to be believed."""
        try:
            return self._check(parse_envelope(entry.value))
        except Untrusted as error:
            self.problems.append(f"the record at offset {entry.offset} was changed or forged: {error}")
            return None

    def reaches(self, beat: Heartbeat) -> bool:
        return beat.number == 0 or beat.number in self._links

    def gaps(self, beat: Heartbeat | None) -> list[str]:
        """What is missing, up to the last link or to the head that a heartbeat signs, whichever is later."""
        gaps, previous = [], 0
        for number in sorted(self._links):
            if number > previous + 1:
                gaps.append(f"{_span(previous + 1, number - 1)} missing")
            elif self._links[number][1] != (self._links[previous][0] if previous else ""):
                gaps.append(f"record {number} does not follow from record {previous}")
            previous = number
        if beat is None:
            gaps.append("no heartbeat signs the end of the chain, so records may be missing there; start the monitor")
        elif beat.number > previous:
            gaps.append(f"{_span(previous + 1, beat.number)} missing from the end")
        elif beat.number in self._links and self._links[beat.number][0] != beat.head:
            gaps.append(f"record {beat.number} is not the one that the monitor's heartbeat signs")
        return gaps

    def _check(self, envelope: Envelope) -> Checked | None:
        record = self.keyring.open(envelope, vouched=True)
        link = record.link
        if link is None or link.partition != self.partition:
            raise Untrusted("it is no link of this partition's chain")
        known = self._links.get(link.number)
        if known and known[0] == envelope.digest:
            return None
        if envelope.key in self.keyring.revoked:
            raise Untrusted(f"signed by the revoked key {envelope.key}")
        # A monitor that crashes before its very first checkpoint announces its policy afresh.
        if known and len(self._links) > 1 and not self._forked:
            self._forked = True
            self.problems.append(f"the chain forks at record {link.number}, as when a monitor loses its state")
        self._links[link.number] = (envelope.digest, link.after)
        ts, refusal = record.ts, record.problem if isinstance(record, Relay) else None
        if isinstance(record, Relay) and record.order:
            envelope = record.order
            record = self.keyring.open(envelope, vouched=True)
            if isinstance(record, KeyChange) and refusal is None:
                self.keyring.apply(record)
        return Checked(link, ts, record, self.keyring.keys[envelope.key], envelope, refusal)


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"
