"""What should happen to each of the demo's agents, and whether it has."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from killcord.demo.stage import Player
from killcord.records.findings import Alert, Finding

EXPECTED: Final = {
    "healthy": [],
    "looper": ["loop"],
    "burster": ["spike"],
    "creeper": ["drift", "calls"],
    "thief": ["bait"],
}
"""The rules that fire on each agent, in order."""

REVIVED: Final = "creeper"


@dataclass
class Story:
    players: dict[str, Player]
    alerts: list[Alert] = field(default_factory=list)
    revived: bool = False

    def findings(self, agent: str) -> list[Finding]:
        return [alert for alert in self.alerts if isinstance(alert, Finding) and alert.agent == agent]

    def kill_to_lift(self) -> str | None:
        """The operator waits until the kill has been on show for a moment."""
        if self.revived or self.players[REVIVED].counts["killed"] < 5:
            return None
        return next((it.decision for it in self.findings(REVIVED) if it.response == "kill"), None)

    def shortcomings(self) -> Iterator[str]:
        """All that has not gone as it should, so far."""
        for name, player in self.players.items():
            fired = list(dict.fromkeys(finding.rule for finding in self.findings(name)))
            if fired != EXPECTED[name]:
                yield f"{name} should have tripped {EXPECTED[name]}, and tripped {fired}"
            if player.last != (wanted := "killed" if name == "thief" else "ran"):
                yield f"the last call of {name} should have been {wanted!r}, and was {player.last!r}"
        players = self.players
        if players["healthy"].counts.keys() != {"ran"}:
            yield "a call of the healthy agent did not run"
        if (searches := players["looper"].tools_run["search"]) != 4:
            yield f"the looper should have searched 4 times, and searched {searches}"
        if not players["burster"].counts["refused"]:
            yield "no call of the burster was refused"
        if players["thief"].tools_run["http.post"]:
            yield "the thief sent the key out"
        if not self.revived:
            yield f"{REVIVED} was never killed and revived"
