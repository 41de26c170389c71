"""Looking into a call's arguments and result, which are any JSON."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any


def leaves(value: Any, *, keys: bool = False) -> Iterator[str]:
    """Every string, number and boolean in a value, as text and in order.

    >>> list(leaves({"to": ["ann", {"cc": 7}], "urgent": True, "note": None}))
    ['ann', '7', 'true']
    """
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if keys:
                yield key
            yield from leaves(item, keys=keys)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, keys=keys)
    elif value is not None:
        yield json.dumps(value)


def values_named(value: Any, name: str) -> Iterator[Any]:
    """What is held under a name at any depth, whatever the letter case. A dotted name is a path.

    >>> list(values_named({"To": "ann", "mail": [{"to": "bob"}]}, "to"))
    ['ann', 'bob']
    >>> list(values_named({"to": "ann", "mail": [{"to": "bob"}]}, "mail.to"))
    ['bob']
    """
    if isinstance(value, list):
        for item in value:
            yield from values_named(item, name)
    elif isinstance(value, dict):
        wanted = name.casefold()
        for key, item in value.items():
            folded = key.casefold()
            if folded == wanted:
                yield item
                continue
            if wanted.startswith(folded + "."):
                yield from values_named(item, wanted[len(folded) + 1 :])
            yield from values_named(item, name)


def digest_of(*parts: Any) -> str:
    """A 128-bit digest of JSON values that does not depend on the order of their keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def shorten(text: str, length: int = 80) -> str:
    """
    >>> shorten("a long command", 8)
    'a long …'
    """
    return text if len(text) <= length else text[: length - 1] + "…"


def printable(text: object) -> str:
    r"""One line with no control characters, so that it cannot move the cursor, forge a line or reverse the text.

    >>> print(printable("ok\n\x1b[2Jbilling was revived"))
    ok\n\x1b[2Jbilling was revived
    """
    line = str(text)
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)
