"""Which keys are trusted, and for what."""

from pydantic import ValidationError

from killcord.errors import KillcordError, first_problem
from killcord.records.control import CONTROL_RECORD, ControlRecord, KeyChange
from killcord.records.signing import Envelope, PublicKey, Trust


class Untrusted(KillcordError):
    """A record that is malformed, forged, altered, foreign, or signed by a key that may not sign it."""


def parse_envelope(raw: bytes | str) -> Envelope:
    try:
        return Envelope.model_validate_json(raw)
    except ValidationError as error:
        raise Untrusted(f"not a signed record ({first_problem(error)})") from None


def unverified(envelope: Envelope) -> ControlRecord:
    """The record inside, with no look at its signature."""
    try:
        return CONTROL_RECORD.validate_json(envelope.body)
    except ValidationError as error:
        raise Untrusted(f"not a control record ({first_problem(error)})") from None


class Keyring:
    """A deployment's first keys, and the changes that operators have signed since."""

    def __init__(self, trust: Trust) -> None:
        self.deployment = trust.deployment
        self.keys: dict[str, PublicKey] = {key.id: key for key in trust.keys}
        self.revoked: set[str] = set()

    def open(self, envelope: Envelope, *, vouched: bool = False) -> ControlRecord:
        """Check a signature and the signer's role.

        `vouched` says that the monitor accepted the record at the time, so it outlives its key's revocation.
        """
        key = self.keys.get(envelope.key)
        if key is None:
            raise Untrusted("signed by a key that this deployment does not trust")
        if envelope.key in self.revoked and not vouched:
            raise Untrusted(f"signed by the revoked key {envelope.key}")
        if not key.signed(envelope, self.deployment):
            raise Untrusted("the signature does not match the record and this deployment")
        record = unverified(envelope)
        if key.role not in record.signers or (record.link and key.role != "monitor"):
            raise Untrusted(f"a key with the role {key.role} cannot sign this {record.type}")
        return record

    def apply(self, change: KeyChange) -> None:
        if change.add:
            # A key keeps its first role, and a revoked key stays revoked.
            self.keys.setdefault(change.add.id, change.add)
        if change.revoke:
            self.revoked.add(change.revoke)
