"""What a review reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

GapKind = Literal[
    "no-canary",
    "no-hard-limit",
    "too-lenient",
    "never-matches",
    "hidden-argument",
    "not-enforced",
    "fails-open",
    "no-operator-key",
    "exposed-key",
    "no-kill-path",
    "not-in-force",
]

_MOST_LISTED: Final = 5


@dataclass(frozen=True)
class Gap:
    kind: GapKind
    problem: str
    fix: str
    serious: bool = False
    """A protection that seems to be there is not. Any other gap is a warning."""
    rule: str | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.rule}" if self.rule else self.kind


def listed(names: Iterable[str]) -> str:
    """
    >>> listed("abcdefg")
    'a, b, c, d, e and 2 more'
    """
    unique = list(dict.fromkeys(names))
    more = len(unique) - _MOST_LISTED
    return ", ".join(unique[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
