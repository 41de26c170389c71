"""The overview in pieces of a size that a page can show, however large the fleet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal, get_args

from killcord.operator import Overview
from killcord.operator.overview import Standing, live_guards
from killcord.records.control import BreakerChange, Hold, Kill
from killcord.records.status import AgentStatus

Sorting = Literal["standing", "agent", "calls", "refused", "findings", "seen"]

CARDS: Final = 20
"""Of each kind, on one page."""

_GRAVITY: Final = {standing: rank for rank, standing in enumerate(get_args(Standing))}
_IN_FLIGHT: Final = 10


def standings(overview: Overview, now: float) -> dict[str, Standing]:
    """Of every agent that has reported or is killed by name. A glob is no agent."""
    names = overview.statuses.keys() | {kill.agent for kill in overview.kills() if not kill.glob}
    return {name: overview.standing(name, now) for name in names}


def ranked(overview: Overview, fleet: dict[str, Standing], sorting: Sorting) -> list[str]:
    """Ties go by name, so that rows stay where they are."""
    names = sorted(fleet, key=lambda name: (name.casefold(), name))
    if sorting == "standing":
        names.sort(key=lambda name: _GRAVITY[fleet[name]])
    elif sorting != "agent":
        names.sort(key=lambda name: -(getattr(overview.statuses.get(name), sorting, None) or 0))
    return names


def agent_row(overview: Overview, name: str, now: float) -> dict[str, Any]:
    status = overview.statuses.get(name) or AgentStatus(agent=name)
    return {
        **status.model_dump(include={"agent", "seen", "calls", "refused", "findings", "sessions"}),
        "standing": overview.standing(name, now),
        "guards": live_guards(status, now),
        "reported": name in overview.statuses,
    }


def open_matters(overview: Overview, now: float, agent: str | None = None) -> dict[str, Any]:
    """The held calls, kills, stops and breakers of one agent or of all: how many, and the most pressing."""
    statuses: Iterable[AgentStatus] = overview.statuses.values()
    if agent is None:
        halts = overview.kills()
    else:
        statuses = [overview.statuses[agent]] if agent in overview.statuses else []
        control = overview.controls[overview.partition_of(agent)]
        halts = [*control.halts.of_agent(agent), *control.halts.stops(agent)]
    halts.sort(key=lambda kill: (not kill.glob, -kill.ts))
    holds = sorted((it for status in statuses for it in status.holds if it.expires > now), key=lambda it: it.expires)
    breakers = sorted((it for status in statuses for it in status.breakers), key=lambda it: (it.agent, it.id))
    kills, stops = [it for it in halts if it.level != "stop"], [it for it in halts if it.level == "stop"]
    return {
        "holds": _some(holds, map(_record, holds[:CARDS])),
        "kills": _some(kills, (_kill_card(overview, kill) for kill in kills[:CARDS])),
        "stops": _some(stops, (_kill_card(overview, stop) for stop in stops[:CARDS])),
        "breakers": _some(breakers, map(_record, breakers[:CARDS])),
    }


def matter_of(overview: Overview, agent: str, decision: str, now: float) -> dict[str, Any]:
    """The kill, stop, hold or breaker that followed from a finding, if it is still in force."""
    status = overview.statuses.get(agent) or AgentStatus(agent=agent)
    kill = overview.controls[overview.partition_of(agent)].halts.active.get(decision)
    return {
        "kill": kill and _kill_card(overview, kill),
        "hold": next((_record(it) for it in status.holds if it.id == decision and it.expires > now), None),
        "breaker": next((_record(it) for it in status.breakers if it.id == decision), None),
    }


def _some(everything: Sequence[object], shown: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {"total": len(everything), "rows": list(shown)}


def _record(record: Hold | BreakerChange) -> dict[str, Any]:
    return record.model_dump(exclude={"link", "paths"})


def _kill_card(overview: Overview, kill: Kill) -> dict[str, Any]:
    covered = overview.covered(kill)
    view = overview.kill_view(kill, covered)
    return {
        **view.model_dump(exclude={"waiting_for", "in_flight"}),
        "agents": len(covered),
        "waiting_for": len(view.waiting_for),
        "in_flight": Counter(view.in_flight).most_common(_IN_FLIGHT),
    }
