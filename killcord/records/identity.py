"""Credentials that tie a sender to one agent's name.

Kafka's ACLs cover topics, not keys, so each event carries its own proof. A keyed hash is used because checking a
signature would cost several times as much as judging the event.
"""

import base64
import hashlib
import hmac
from dataclasses import dataclass, field
from typing import Final, Self

from killcord.errors import KillcordError

_PREFIX: Final = "kc1"


@dataclass(frozen=True, slots=True)
class Credential:
    """
    >>> issued = Credential.issue(b"the deployment's secret", "billing")
    >>> held = Credential.parse(issued.token)
    >>> issued.proves(b"event", held.prove(b"event")), issued.proves(b"another", held.prove(b"event"))
    (True, False)
    """

    agent: str
    secret: bytes = field(repr=False)

    @classmethod
    def issue(cls, identity_key: bytes, agent: str) -> Self:
        return cls(agent, hmac.digest(identity_key, agent.encode(), "sha256"))

    @classmethod
    def parse(cls, token: str) -> Self:
        try:
            prefix, agent, secret = token.strip().split(".")
            credential = cls(base64.urlsafe_b64decode(agent + "==").decode(), bytes.fromhex(secret))
        except ValueError:
            credential = None
        if credential is None or prefix != _PREFIX or len(credential.secret) != 32:
            raise KillcordError("that is not an agent's credential; get one with: killcord enroll AGENT")
        return credential

    @property
    def token(self) -> str:
        return f"{_PREFIX}.{base64.urlsafe_b64encode(self.agent.encode()).decode().rstrip('=')}.{self.secret.hex()}"

    def prove(self, value: bytes) -> bytes:
        return hashlib.blake2b(value, key=self.secret, digest_size=16).digest()

    def proves(self, value: bytes, proof: bytes | None) -> bool:
        return proof is not None and hmac.compare_digest(self.prove(value), proof)
