"""A replay's result, for someone who may not know killcord's words yet."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Final

from killcord.cli.options import POLICY_FILE
from killcord.cli.terminal import say
from killcord.engine.replay import Replay
from killcord.policy import Policy
from killcord.records.findings import SEVERITY, Finding, Response
from killcord.records.payloads import shorten
from killcord.records.times import format_duration
from killcord.traces.summary import MAX_STEP_BACK, AgentSummary, Summary

_Row = tuple[str, str, str, str]

_SHOWN_AGENTS: Final = 10
_MEANINGS: Final[dict[Response, str]] = {
    "alert": "tells you, and blocks nothing",
    "hold": "holds the call for a person's approval",
    "refuse": "refuses that call",
    "open": "opens a breaker: those calls pause, the rest go on",
    "stop": "stops the session",
    "quarantine": "cuts the agent off from the network",
    "kill": "stops the agent until a person revives it",
}


def caveats(summary: Summary, policy: Policy) -> Iterator[str]:
    """What the rules could not judge properly."""
    if summary.untimed and (skipped := [name for name, rule in policy.rules.items() if rule.timed]):
        which = "the calls" if summary.untimed == summary.calls else f"{summary.untimed:,} of the calls"
        yield f"there is no time (ts) on {which}, so these rules skipped them: {', '.join(skipped)}"
    if summary.out_of_order:
        late = f"{_count(summary.out_of_order, 'call')} came over {format_duration(MAX_STEP_BACK)} out of order"
        yield f"{late}, so rules about rates may be wrong; sort each agent's events by time"


def print_summary(summary: Summary, run: Replay, policy_name: str | None) -> None:
    """The totals come last, where they are still on the screen."""
    if not summary.calls and not summary.findings:
        say("There were no tool calls to replay.")
        return
    flagged = [(name, agent) for name, agent in summary.agents.items() if agent.findings]
    flagged.sort(key=lambda item: (-item[1].severity, -item[1].findings))
    refused = {name: agent.refused for name, agent in run.agents.items()}
    for name, agent in flagged[:_SHOWN_AGENTS]:
        _print_agent(name, agent, refused.get(name, 0))
    if len(flagged) > _SHOWN_AGENTS:
        say(f"... and {_count(len(flagged) - _SHOWN_AGENTS, 'more agent')}; --json prints every finding.")
        say()
    if flagged:
        _print_rules(summary)

    policy_name = policy_name or (POLICY_FILE.name if POLICY_FILE.exists() else "default")
    calls, agents = _count(summary.calls, "call"), _count(len(summary.agents), "agent")
    say(f'Replayed {calls} by {agents} under the policy "{policy_name}"{_period(summary)}.')
    found = f"{_count(summary.findings.total(), 'finding')} on {_count(len(flagged), 'agent')}"
    if not flagged:
        say("No rule fired.")
    elif run.policy.mode == "shadow":
        say(f"{found}. In shadow nothing is blocked, so every rule saw every call.")
    else:
        say(f"{found}; {_count(sum(refused.values()), 'call')} would not have run." if refused else f"{found}.")
        if summary.reaches("stop"):
            say("Rules see nothing after a kill or a stop. Add --shadow to let them judge every call.")


def _print_agent(name: str, agent: AgentSummary, refused: int) -> None:
    say(f"{name}: {_count(agent.calls, 'call')}" + (f", of which {refused:,} would not have run" if refused else ""))
    _print_table([_row_of(finding) for finding in agent.kept])
    if agent.findings > len(agent.kept):
        say(f"  ... and {_count(agent.findings - len(agent.kept), 'more finding')}")
    say()


def _row_of(finding: Finding) -> _Row:
    what = shorten(f"{finding.rule}: {finding.message}", 200)
    return f"  call {finding.call:,}", _clock(finding.ts), finding.response, what


def _print_rules(summary: Summary) -> None:
    rows = [("Rule", "Findings", "Agents", "Response")]
    for rule, response in sorted(summary.findings, key=lambda key: (-SEVERITY[key[1]], key[0])):
        findings, agents = summary.findings[rule, response], len(summary.concerned[rule, response])
        rows.append((rule, f"{findings:8,}", f"{agents:6,}", f"{response} ({_MEANINGS[response]})"))
    _print_table(rows)
    say()


def _print_table(rows: list[_Row]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip())


def _period(summary: Summary) -> str:
    first = min(agent.first for agent in summary.agents.values())
    last = max(agent.last for agent in summary.agents.values())
    return f", from {_clock(first)} to {_clock(last)} UTC" if last else ""


def _clock(ts: float | None) -> str:
    return "" if ts is None else f"{datetime.fromtimestamp(ts, UTC):%Y-%m-%d %H:%M:%S}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
