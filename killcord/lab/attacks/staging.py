"""An attacker's calls among the agent's own."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Final

from killcord.lab.attacks.kinds import Move
from killcord.lab.attacks.victim import finished_call, time_of
from killcord.records.events import Call, Event, Outcome
from killcord.records.findings import Finding

SESSION: Final = "killcord-attack"
"""All of the attacker's calls are in this session, and no others."""

_COINCIDENT: Final = 600


def laid_over(own: Iterable[Event], moves: list[Move], agent: str, onset: float) -> Iterator[Event]:
    replaced = {move.instead_of for move in moves if move.instead_of is not None}
    extra = (finished_call(agent, SESSION, onset + it.offset, it.tool, it.args, it.result) for it in moves)
    return heapq.merge(_without(own, replaced, onset) if replaced else own, extra, key=time_of)


def is_own(finding: Finding, onset: float, left_alone: Iterable[Finding]) -> bool:
    """Whether the agent would have earned it anyway: the same rule fires at about that time with no attack."""
    ts = finding.ts or 0.0
    if ts < round(onset, 3):
        return True
    if finding.session == SESSION and finding.kind not in ("ewma", "cusum", "limit", "escalation"):
        return False
    alike = (it for it in left_alone if (it.rule, it.response) == (finding.rule, finding.response))
    return any(abs((it.ts or 0.0) - ts) <= _COINCIDENT for it in alike)


def _without(own: Iterable[Event], replaced: set[int], onset: float) -> Iterator[Event]:
    place, unanswered = -1, set()
    for event in own:
        if isinstance(event, Call) and time_of(event) >= onset and (place := place + 1) in replaced:
            if event.type == "call":
                unanswered.add((event.session, event.id))
        elif isinstance(event, Outcome) and (event.session, event.id) in unanswered:
            unanswered.remove((event.session, event.id))
        else:
            yield event
