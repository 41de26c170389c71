"""Alerts in words. They hold an agent's text, which whoever shows them must escape."""

from collections import Counter
from collections.abc import Iterable
from typing import Final

from killcord.records.findings import Alert, Finding, Response

_OUTCOMES: Final[dict[Response, str]] = {
    "alert": "raised an alert",
    "hold": "has a call waiting for approval",
    "refuse": "had a call refused",
    "open": "tripped a breaker",
    "stop": "had a session stopped",
    "quarantine": "was quarantined",
    "kill": "was killed",
}
_COUNTED: Final = {
    "kill": "killed",
    "quarantine": "quarantined",
    "stop": "stopped",
    "hold": "held",
    "open": "tripped",
    "refuse": "refused",
    "alert": "flagged",
    "shadow": "in shadow",
    "resolved": "resolved",
}


def headline(alert: Alert) -> str:
    """
    >>> headline(Finding(id="f-1", agent="billing", rule="calls", kind="limit", response="kill", message="51 calls"))
    'billing was killed (calls): 51 calls'
    """
    if not isinstance(alert, Finding):
        return f"{alert.agent} resolved ({alert.rule}): {alert.message}"
    return f"{alert.agent} {outcome_of(alert)} ({alert.rule}): {alert.message}"


def outcome_of(finding: Finding) -> str:
    """What follows the agent's name."""
    return f"would get {finding.response}, in shadow" if finding.shadow else _OUTCOMES[finding.response]


def summary(alerts: Iterable[Alert]) -> str:
    """Counts, with no text of an agent's.

    >>> killed = Finding(id="f-1", agent="billing", rule="calls", kind="limit", response="kill", message="51 calls")
    >>> summary([killed.model_copy(update={"shadow": True}), killed, killed])
    '2 killed, 1 in shadow'
    """
    counts = Counter(
        "resolved" if not isinstance(it, Finding) else "shadow" if it.shadow else it.response for it in alerts
    )
    return ", ".join(f"{counts[key]:,} {word}" for key, word in _COUNTED.items() if counts[key])


def next_step(alert: Alert) -> str:
    """The command to run. It holds only an id of the monitor's, so it is safe to paste into a shell."""
    verb = "approve" if isinstance(alert, Finding) and alert.response == "hold" and alert.decision else "explain"
    return f"killcord {verb} {alert.decision or alert.id}"
