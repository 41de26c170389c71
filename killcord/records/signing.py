"""Ed25519 signatures that bind a record to one deployment."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, field_validator

Role = Literal["operator", "monitor", "enforcer"]


class Envelope(BaseModel, frozen=True):
    """A signed record. The signature covers `body` as text, so no language has to write JSON the way Python does."""

    v: Literal[1] = 1
    key: str
    body: str
    signature: str

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.body.encode()).hexdigest()[:32]


class PublicKey(BaseModel, frozen=True):
    role: Role
    name: str
    key: str
    """The 32 raw bytes, in base64."""

    @field_validator("key")
    @classmethod
    def _is_a_key(cls, key: str) -> str:
        Ed25519PublicKey.from_public_bytes(base64.b64decode(key, validate=True))
        return key

    @property
    def id(self) -> str:
        return _key_id(base64.b64decode(self.key))

    def signed(self, envelope: Envelope, deployment: str) -> bool:
        try:
            verifier = Ed25519PublicKey.from_public_bytes(base64.b64decode(self.key))
            verifier.verify(base64.b64decode(envelope.signature, validate=True), _covered(deployment, envelope.body))
        except (InvalidSignature, ValueError):
            return False
        return True


class Trust(BaseModel, frozen=True):
    """A deployment's id and the public keys that it starts from. It holds no secret."""

    v: Literal[1] = 1
    deployment: str
    keys: tuple[PublicKey, ...]


@dataclass(frozen=True)
class Signer:
    deployment: str
    private_key: Ed25519PrivateKey

    @classmethod
    def generate(cls, deployment: str) -> Self:
        return cls(deployment, Ed25519PrivateKey.generate())

    @cached_property
    def key_id(self) -> str:
        return _key_id(self.private_key.public_key().public_bytes_raw())

    def public_key(self, role: Role, name: str) -> PublicKey:
        raw = self.private_key.public_key().public_bytes_raw()
        return PublicKey(role=role, name=name, key=base64.b64encode(raw).decode())

    def sign(self, record: BaseModel) -> Envelope:
        body = record.model_dump_json(exclude_none=True)
        signature = self.private_key.sign(_covered(self.deployment, body))
        return Envelope(key=self.key_id, body=body, signature=base64.b64encode(signature).decode())


def _covered(deployment: str, body: str) -> bytes:
    return f"killcord/1\n{deployment}\n{body}".encode()


def _key_id(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()[:16]
