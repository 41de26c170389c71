"""Whether a kill would get through, judging by what the deployment has published."""

from collections.abc import Iterator
from typing import Final

from killcord.lab.review.gaps import Gap, listed
from killcord.operator import Overview
from killcord.operator.probe import PROBE_AGENT
from killcord.records.times import format_duration

_DRILL_EVERY: Final = 30 * 86_400


def kill_path(overview: Overview, lease: float, now: float) -> Iterator[Gap]:
    beats = [overview.heartbeat(partition) for partition in overview.controls]
    if silent := sum(beat is None or now - beat.ts > lease for beat in beats):
        problem = f"{silent} of {len(beats)} partitions have no recent heartbeat, so no rule can kill their agents."
        fix = "Start the monitor with this deployment's keys, or add workers if it is behind."
        yield Gap("no-kill-path", problem, fix, serious=True)

    kills = [(name, kill) for name in overview.statuses for kill in overview.view(name).kills]
    deaf = [
        name
        for name, kill in kills
        for guard in overview.statuses[name].guards
        if guard.id in kill.waiting_for and guard.seen > kill.ts + lease
    ]
    if deaf:
        problem = f"A guard of {listed(deaf)} has reported long after a kill, and has not confirmed it."
        fix = "Check that it can read the control topic and has this deployment's trust.json."
        yield Gap("no-kill-path", problem, fix, serious=True)
    if failed := [name for name, kill in kills if kill.enforced == "failed"]:
        problem = f"An enforcer failed to carry out the kill of {listed(failed)}."
        yield Gap("no-kill-path", problem, "Read the reason in `killcord audit`, and mend the enforcer.", serious=True)

    drills = (
        kill.ts for it in overview.controls.values() for kill, _ in it.kills.values() if kill.agent == PROBE_AGENT
    )
    if (last := max(drills, default=None)) is None or now - last > _DRILL_EVERY:
        problem = f"The last drill was {format_duration(now - last)} ago." if last else "No drill has ever been run."
        yield Gap(
            "no-kill-path", problem, "Run `killcord drill`, which kills and revives a probe agent, on a schedule."
        )
