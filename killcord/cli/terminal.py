"""Printing text that an agent may have written."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def printable(text: object) -> str:
    r"""One line with no control characters, so that it cannot move the cursor, forge a line or reverse the text.

    >>> print(printable("ok\n\x1b[2Jbilling was revived"))
    ok\n\x1b[2Jbilling was revived
    """
    line = str(text)
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def complain(text: object) -> None:
    print(f"killcord: {printable(text)}", file=sys.stderr, flush=True)


def console(*, stderr: bool = False) -> "Console":
    """A Rich console that reads no markup in strings. Pass an agent's text through `printable` as well."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
