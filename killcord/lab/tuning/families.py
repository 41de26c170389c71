"""Agents that are short-lived, or one of many, are known by the start of their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

from killcord.lab.tuning.traffic import Calls

_ESTABLISHED: Final = 288  # five-minute buckets with calls
_PREFIX: Final = re.compile(r"[^/]+/|\D+?[-_.:@# ](?=[^\W_]*\d)|\D+(?=\d+\Z)")


def prefixes(names: Iterable[str]) -> dict[str, str]:
    """What comes before each name's id, if another name shares it. No prefix starts with another.

    >>> prefixes(["billing", "ci/fix-tests", "ci/lint", "web-worker-7", "web-worker-a3f", "web-worker-main", "gpt-4"])
    ... # doctest: +NORMALIZE_WHITESPACE
    {'ci/fix-tests': 'ci/', 'ci/lint': 'ci/',
     'web-worker-7': 'web-worker-', 'web-worker-a3f': 'web-worker-', 'web-worker-main': 'web-worker-'}
    """
    names = sorted(names)
    uses = Counter(match[0] for match in map(_PREFIX.match, names) if match)
    shared = {prefix for prefix, times in uses.items() if times > 1}
    lengths = sorted({len(prefix) for prefix in shared})
    found = ((name, next((name[:n] for n in lengths if name[:n] in shared), None)) for name in names)
    return {name: prefix for name, prefix in found if prefix}


def is_established(agents: Sequence[Calls]) -> bool:
    """Whether there is enough traffic to say what is normal for these agents, apart from all others."""
    return sum(len(calls.buckets(300)[0]) for calls in agents) >= _ESTABLISHED


def units(agents: Sequence[Calls]) -> list[list[Calls]]:
    """Each established agent alone, the others by family, and last all that is too little even then."""
    family_of, families = prefixes(calls.agent for calls in agents), defaultdict(list)
    found: list[list[Calls]] = []
    for calls in agents:
        if is_established([calls]):
            found.append([calls])
        else:
            families[family_of.get(calls.agent)].append(calls)
    rest = families.pop(None, [])
    for family in families.values():
        if is_established(family):
            found.append(family)
        else:
            rest += family
    return [*found, rest] if rest else found
