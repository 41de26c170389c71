"""Keeping named arguments and secret-looking values inside the agent's process."""

import hashlib
import json
import re
from typing import Any, Final

from killcord.policy.model import Privacy
from killcord.rule import matcher

_SECRET_NAME: Final = r"(?:password|passwd|passphrase|secret|(?:api|access|secret|private)[_-]?key|token|authorization)"
_IS_SECRET_NAME: Final = re.compile(rf"{_SECRET_NAME}\Z", re.IGNORECASE).search
# No repeat is unbounded before something that can fail to match, so hostile text costs linear time.
_SECRET_TEXT: Final = re.compile(
    "|".join(
        [
            r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,30}PRIVATE KEY-----|\Z))",
            r"\b((?:AKIA|ASIA)[A-Z0-9]{16})",
            r"\b((?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|AIza|hf_|npm_)[\w-]{16,})",
            r"\b(eyJ[\w.-]{30,}|kc1\.[\w.-]{60,})",
            r"\b(?:Bearer|Basic) ([\w.+/=~-]{16,})",
            r"://[^\s/:@]{0,100}:([^\s/@]{1,200})@",
            rf"""(?i:{_SECRET_NAME})["']? {{0,3}}[=:] {{0,3}}(?!Bearer |Basic )("[^"\n]+|'[^'\n]+|[^\s"'&,;]+)""",
        ]
    )
)


class Veil:
    """Each hidden value becomes a tag. Equal values get equal tags, so the monitor still tells a loop from progress.

    >>> veil = Veil(Privacy(args=("ssn",), secrets=True), key=b"known only to this process")
    >>> veil.over({"user": {"SSN": "078-05-1120"}, "command": "mysql --password=hunter2 shop"})  # doctest: +ELLIPSIS
    {'user': {'SSN': '[hidden ...]'}, 'command': 'mysql --password=[hidden ...] shop'}
    """

    def __init__(self, settings: Privacy, key: bytes) -> None:
        self._is_named = matcher(settings.args)
        self._secrets = settings.secrets
        self._key = key

    def over(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                self.over(name): self._tag(item) if self._hides(name) and item is not None else self.over(item)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.over(item) for item in value]
        if self._secrets and isinstance(value, str):
            return _SECRET_TEXT.sub(self._replace, value)
        return value

    def _hides(self, name: str) -> bool:
        return bool(self._is_named(name) or (self._secrets and _IS_SECRET_NAME(name)))

    def _replace(self, match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        text = match.string
        return text[match.start() : start] + self._tag(text[start:end]) + text[end : match.end()]

    def _tag(self, value: Any) -> str:
        # Keyed, or a short value could be guessed. Letters only, or `repeat` would take it for a nonce.
        digest = hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), key=self._key, digest_size=12).digest()
        return f"[hidden {''.join(chr(ord('g') + byte % 20) for byte in digest)}]"
