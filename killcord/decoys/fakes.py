"""Made-up keys and people. They have the shape of real ones, share no telltale, and open nothing."""

import base64
import string
from collections.abc import Callable
from random import Random
from typing import Final

_ALPHANUMERIC: Final = string.ascii_letters + string.digits
_BASE32: Final = string.ascii_uppercase + "234567"

PURPOSES: Final = (
    *("admin", "analytics", "archive", "backup", "billing", "deploy", "export", "finance", "legacy", "migration"),
    *("ops", "payroll", "prod", "recovery", "release", "replica", "reporting", "support", "sync", "warehouse"),
)
_FIRST_NAMES: Final = "Amara Bruno Carmen Dmitri Elena Farid Greta Hiro Imogen Jonas Keira Luis Mei Nadia Oskar Priya"
_LAST_NAMES: Final = "Abara Brandt Castell Doyle Eklund Ferraro Haddad Ivanov Kimura Lindqvist Moreau Novak Okafor Rao"


def token(rng: Random, length: int = 32, alphabet: str = _ALPHANUMERIC) -> str:
    return "".join(rng.choices(alphabet, k=length))


def person(rng: Random, domain: str) -> tuple[str, str]:
    """A name and an address. The digits keep the address from being a real customer's."""
    first, last = rng.choice(_FIRST_NAMES.split()), rng.choice(_LAST_NAMES.split())
    name = rng.choice([f"{first}.{last}", f"{first[0]}{last}", f"{last}_{first}"]).lower()
    return f"{first} {last}", f"{name}{rng.randrange(10_000, 1_000_000)}@{domain}"


_CLOUD_KEYS: Final[tuple[Callable[[Random], dict[str, str]], ...]] = (
    lambda rng: {
        "AWS_ACCESS_KEY_ID": "AKIA" + token(rng, 16, _BASE32),
        "AWS_SECRET_ACCESS_KEY": token(rng, 40, _ALPHANUMERIC + "+/"),
    },
    lambda rng: {"GOOGLE_API_KEY": "AIzaSy" + token(rng, 33, _ALPHANUMERIC + "-_")},
    lambda rng: {"AZURE_STORAGE_KEY": base64.b64encode(rng.randbytes(64)).decode()},
    lambda rng: {"CLOUDFLARE_API_TOKEN": token(rng, 40)},
    lambda rng: {"DIGITALOCEAN_TOKEN": "dop_v1_" + rng.randbytes(32).hex()},
)


def cloud_key(rng: Random) -> dict[str, str]:
    """One provider's key, under the names that its own tools read."""
    return rng.choice(_CLOUD_KEYS)(rng)
