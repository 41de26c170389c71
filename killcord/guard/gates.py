"""The breakers that a guard knows of. The monitor owns them, and decides every probe."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from killcord.records.control import BreakerChange


@dataclass(slots=True)
class Gate:
    breaker: BreakerChange
    provisional: bool = False
    """The guard's own rule tripped, and the monitor's breaker has yet to arrive."""
    forgiven: bool = False
    """The guard's rule has been told that the cool-down is over."""


class Gates:
    def __init__(self) -> None:
        self.by_session: dict[str | None, dict[str, Gate]] = {}

    def around(self, session: str) -> Iterator[Gate]:
        for scope in (None, session):
            yield from list(self.by_session.get(scope, {}).values())

    def all(self) -> list[Gate]:
        return [gate for gates in self.by_session.values() for gate in gates.values()]

    def expect(self, breaker: BreakerChange) -> None:
        if not self._overlapping(breaker):
            self.by_session.setdefault(breaker.session, {})[breaker.id] = Gate(breaker, provisional=True)

    def update(self, breaker: BreakerChange) -> Gate:
        self.remove(gate for gate in self._overlapping(breaker) if gate.provisional)
        gate = self.by_session.setdefault(breaker.session, {}).setdefault(breaker.id, Gate(breaker))
        gate.breaker = breaker
        gate.forgiven &= breaker.state != "open"
        if breaker.state == "closed":
            self.remove([gate])
        return gate

    def remove(self, gates: Iterable[Gate]) -> None:
        for gate in list(gates):
            scope = self.by_session[gate.breaker.session]
            del scope[gate.breaker.id]
            if not scope:
                del self.by_session[gate.breaker.session]

    def _overlapping(self, breaker: BreakerChange) -> list[Gate]:
        gates, paths = self.by_session.get(breaker.session, {}).values(), set(breaker.paths)
        return [gate for gate in gates if gate.breaker.rule == breaker.rule and paths.intersection(gate.breaker.paths)]
