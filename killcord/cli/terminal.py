"""Printing text that an agent may have written."""

import sys
from typing import TYPE_CHECKING

from killcord.records.payloads import printable as printable

if TYPE_CHECKING:
    from rich.console import Console


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def complain(text: object) -> None:
    print(f"killcord: {printable(text)}", file=sys.stderr, flush=True)


def console(*, stderr: bool = False) -> "Console":
    """A Rich console that reads no markup in strings. Pass an agent's text through `printable` as well."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
