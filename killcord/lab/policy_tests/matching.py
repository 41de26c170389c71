"""Pairing what a test expects with what was found."""

from collections.abc import Sequence

from killcord.lab.policy_tests.suite import Expectation
from killcord.records.findings import Finding


def unmatched(expected: Sequence[Expectation], found: Sequence[Finding]) -> tuple[list[Expectation], list[Finding]]:
    """What is left of each when as many as possible are paired, one to one (Kuhn, 1955).

    A loose expectation thus never uses up the finding that a precise one needs, in whatever order they are written.
    """
    suiting = [[number for number, finding in enumerate(found) if it.is_met_by(finding)] for it in expected]
    owners: dict[int, int] = {}

    def pair(wish: int, tried: set[int]) -> bool:
        for number in suiting[wish]:
            if number not in tried:
                tried.add(number)
                if number not in owners or pair(owners[number], tried):
                    owners[number] = wish
                    return True
        return False

    missing = [it for wish, it in enumerate(expected) if not pair(wish, set())]
    return missing, [finding for number, finding in enumerate(found) if number not in owners]
