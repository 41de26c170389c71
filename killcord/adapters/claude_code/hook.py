"""One hook event in on stdin, and Claude Code's instructions out on stdout."""

import argparse
import json
import os
import re
import shlex
import sys
from pathlib import Path, PureWindowsPath
from typing import Any, Final, NamedTuple

from killcord.adapters.claude_code.client import TIMEOUT, NothingListens, Unanswered, connect, post

Json = dict[str, Any]

ASKING: Final = "PreToolUse"
EVENTS: Final = ("SessionStart", "UserPromptSubmit", ASKING, "PostToolUse", "PostToolUseFailure", "Stop")
HOLD_WAIT: Final = 120
MAX_INPUT: Final = 64_000_000

_REPORT_WAIT: Final = 15
_MAX_BODY: Final = 15_000_000
_NOT_TYPED: Final = re.compile(r"\s*<(?:task-notification|local-command-std|bash-std)")
_UNWATCHED: Final = "This call was not run: the safety monitor could not be asked, and no tool runs unwatched."


class Setup(NamedTuple):
    url: str
    home: Path | None = None
    """Where the keys are with which to start a monitor. None if the hook must not."""
    agent: str | None = None
    hold_wait: float = HOLD_WAIT

    def arguments(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in self._asdict().items() if value is not None]


def main() -> None:
    parser = argparse.ArgumentParser(prog="killcord's hook")
    parser.add_argument("event", choices=EVENTS)
    parser.add_argument("--url", required=True)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--agent")
    parser.add_argument("--hold-wait", type=float, default=HOLD_WAIT)
    options = vars(parser.parse_args())
    if output := respond(options.pop("event"), sys.stdin.buffer.read(MAX_INPUT + 1), Setup(**options)):
        print(json.dumps(output))


def respond(event: str, raw: bytes, setup: Setup) -> Json:
    """It never raises. Nor does it ever say `allow`, which would skip the user's own permission prompts."""
    try:
        if len(raw) > MAX_INPUT:
            raise Unanswered(f"the hook's input is over {MAX_INPUT:,} bytes")
        given = json.loads(raw)
        return _ask(given, setup) if event == ASKING else _tell(event, given, setup)
    except Exception as error:
        why = str(error) if isinstance(error, Unanswered) else f"the hook failed ({type(error).__name__}: {error})"
        if event == ASKING:
            return _unwatched(why)
        # Only tools are ever blocked. The person can always go on talking.
        return {"systemMessage": _printable(f"killcord: {why}")}


def agent_name(folder: str) -> str:
    """As `killcord replay` names the agent of a transcript.

    >>> agent_name("/home/ann/shop/"), agent_name("/")
    ('shop', 'claude-code')
    """
    return _printable(PureWindowsPath(folder).name[-256:]) or "claude-code"


def _ask(given: Json, setup: Setup) -> Json:
    place = _place(given, setup)
    call = {"id": given.get("tool_use_id"), "tool": given["tool_name"], "args": given["tool_input"]}
    answer = _send(setup, "/v1/calls", {**place, **call, "hold_wait": setup.hold_wait}, TIMEOUT + setup.hold_wait)
    if answer["decision"] == "allow":
        return {}
    if answer.get("rule") == "monitor":
        return _unwatched(f"the gateway at {setup.url} got no verdict from a monitor")
    denial = _denial(answer["message"])
    if answer["decision"] == "stop":
        status = shlex.join(filter(None, ["killcord", "status", place["agent"]]))
        return denial | _ending(f"{answer['message']} To see why and lift it, run in a terminal: {status}")
    if hold := answer.get("hold"):
        return denial | {"systemMessage": _printable(f"killcord held this call as {hold}. See: killcord approve")}
    return denial


def _tell(event: str, given: Json, setup: Setup) -> Json:
    place = _place(given, setup)
    if event == "SessionStart":
        _reach(setup)
    elif event == "UserPromptSubmit":
        # Rules trust the user, and a background task's output arrives as a prompt too.
        role = "tool" if _NOT_TYPED.match(given["prompt"]) else "assistant" if "parent" in place else "user"
        _send(setup, "/v1/messages", {**place, "role": role, "text": given["prompt"]})
    elif event == "Stop":
        if text := given.get("last_assistant_message"):
            _send(setup, "/v1/messages", {**place, "role": "assistant", "text": text})
    else:
        outcome = "ok" if event == "PostToolUse" else None if given.get("is_interrupt") else "error"
        result = _fitted(given.get("tool_response", given.get("error")))
        report = {"id": given["tool_use_id"], "tool": given["tool_name"], "outcome": outcome, "result": result}
        _send(setup, "/v1/outcomes", place | report)
    return {}


def _place(given: Json, setup: Setup) -> Json:
    """`cwd` moves with every `cd`, and a killed agent must not get a new name that way."""
    project = agent_name(os.environ.get("CLAUDE_PROJECT_DIR") or given.get("cwd") or "")
    agent = setup.agent or (None if os.environ.get("KILLCORD_CREDENTIAL") else project)
    session = given["session_id"]
    if child := given.get("agent_id"):
        return {"agent": agent, "session": f"{session}/{child}", "parent": session}
    return {"agent": agent, "session": session}


def _fitted(result: Any) -> Any:
    """A result that is too large to send must still end its call."""
    text = json.dumps(result)
    return result if len(text) <= _MAX_BODY else text[: _MAX_BODY // 8] + text[-_MAX_BODY // 8 :]


def _send(setup: Setup, path: str, body: Json, timeout: float = _REPORT_WAIT) -> Json:
    try:
        return post(setup.url, path, body, timeout)
    except NothingListens:
        _reach(setup)
        return post(setup.url, path, body, timeout)


def _reach(setup: Setup) -> None:
    try:
        connect(setup.url).close()
    except NothingListens:
        if setup.home is None:
            raise
        from killcord.adapters.claude_code.launch import start

        start(setup.home, setup.url)


def _unwatched(why: str) -> Json:
    """The run ends too, or the model would pay to try again and again with nobody counting."""
    way_out = "Put that right and ask again, or to go on without killcord, run in a terminal: killcord hook remove"
    return _denial(_UNWATCHED) | _ending(f"killcord: {why.rstrip('.')}. {way_out}")


def _denial(reason: str) -> Json:
    decision = {"hookEventName": ASKING, "permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": decision}


def _ending(reason: str) -> Json:
    """Never without a denial: alone, it ends the run and the tool still runs."""
    return {"continue": False, "stopReason": _printable(reason)}


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
