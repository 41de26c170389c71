"""The latest findings, each with what resolved it."""

import heapq
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from pydantic import BaseModel, ValidationError

from killcord.alerts import Alert, Finding, Resolution, Severity, severity_of
from killcord.alerts.filters import URGENCY
from killcord.alerts.wording import outcome_of
from killcord.log.protocol import Entry
from killcord.records.findings import ALERT
from killcord.records.payloads import shorten

KEPT: Final = 5000
"""Of each severity, so that a storm of warnings pushes out no kill."""
KEPT_FOR: Final = 7 * 86_400

_MESSAGE: Final = 300


class Ending(BaseModel):
    ts: float
    message: str


class AlertRow(BaseModel):
    """Without the evidence, which may be as large as a call."""

    id: str
    ts: float
    agent: str
    rule: str
    outcome: str
    message: str
    severity: Severity
    resolved: Ending | None = None


class RecentAlerts:
    def __init__(self, alerts: Iterable[Alert]) -> None:
        self._rows: dict[str, AlertRow] = {}
        self._by_decision: dict[str, AlertRow] = {}
        self._oldest_first: dict[Severity, list[tuple[float, str, str]]] = {severity: [] for severity in URGENCY}
        for alert in alerts:
            self._add(alert)

    def hear(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            with suppress(ValidationError):
                self._add(ALERT.validate_json(entry.value))

    def find(self, *, text: str = "", agent: str | None = None, severity: Severity = "info") -> list[AlertRow]:
        """Newest first. `severity` is the least that passes."""
        text = text.casefold()
        rows = [
            row
            for row in self._rows.values()
            if agent in (None, row.agent)
            and URGENCY[row.severity] >= URGENCY[severity]
            and (not text or text in f"{row.agent} {row.outcome} {row.rule} {row.message} {row.id}".casefold())
        ]
        return sorted(rows, key=lambda row: row.ts)[::-1]

    def ending(self, decision: str) -> Ending | None:
        row = self._by_decision.get(decision)
        return row.resolved if row else None

    def _add(self, alert: Alert) -> None:
        if not isinstance(alert, Finding):
            if row := self._by_decision.get(alert.decision):
                row.resolved = ending_of(alert)
        elif alert.id not in self._rows:
            row = self._rows[alert.id] = row_of(alert)
            if alert.decision:
                self._by_decision[alert.decision] = row
            heapq.heappush(kept := self._oldest_first[row.severity], (row.ts, row.id, alert.decision or ""))
            if len(kept) > KEPT:
                _, oldest, decision = heapq.heappop(kept)
                del self._rows[oldest]
                self._by_decision.pop(decision, None)


def ending_of(resolution: Resolution) -> Ending:
    return Ending(ts=resolution.ts or 0, message=resolution.message)


def row_of(finding: Finding, resolution: Resolution | None = None) -> AlertRow:
    return AlertRow(
        id=finding.id,
        ts=finding.ts or 0,
        agent=finding.agent,
        rule=finding.rule,
        outcome=outcome_of(finding),
        message=shorten(finding.message, _MESSAGE),
        severity=severity_of(finding),
        resolved=ending_of(resolution) if resolution else None,
    )
