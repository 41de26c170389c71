"""Calls that are never allowed."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from killcord.records.events import Call
from killcord.records.findings import Response
from killcord.records.payloads import leaves, shorten, values_named
from killcord.rule import Attempt, Globs, Hit, Rule, Scope, matcher

ANY_ARGUMENT: Final = "*"
_EPISODE_GAP: Final = 600


@dataclass(slots=True)
class DenyState:
    last_denied: float | None = None


@dataclass(kw_only=True)
class Deny(Rule[DenyState]):
    """Object to a call of one of `tools` if each name in `args` holds a value that matches one of its globs.

    Letter case does not matter, and names and values are found in lists and at any depth.

    >>> rule = Deny(tools=("send_email",), args={"to": ("secrets@*",)})
    >>> call = Call(agent="a", tool="send_email", args={"mail": {"To": ["ann@example.com", "Secrets@example.com"]}})
    >>> rule.on_call(rule.new_state(), call, Attempt("send_email", 1, 0), 0).message
    "send_email is not allowed with to = 'Secrets@example.com'"
    """

    kind = "deny"
    state_type = DenyState
    local = True
    sees_blocked = True

    then: Response = "refuse"
    scope: Scope = "session"
    args: dict[str, Globs] = field(default_factory=dict)

    @cached_property
    def _patterns(self) -> dict[str, Callable[[str], object]]:
        return {name: matcher(map(_plain, globs)) for name, globs in self.args.items()}

    def on_call(self, state: DenyState, call: Call, attempt: Attempt, now: float) -> Hit | None:
        matched = {}
        for name, matches in self._patterns.items():
            values = call.args if name == ANY_ARGUMENT else list(values_named(call.args, name))
            text = next((text for text in leaves(values) if matches(_plain(text))), None)
            if text is None:
                state.last_denied = None
                return None
            matched[name] = shorten(text)
        fresh = state.last_denied is None or now - state.last_denied > _EPISODE_GAP
        state.last_denied = now
        found = " and ".join(
            repr(text) if name == ANY_ARGUMENT else f"{name} = {text!r}" for name, text in matched.items()
        )
        return Hit(f"{call.tool} is not allowed" + (found and f" with {found}"), {"matched": matched}, fresh=fresh)

    def on_revive(self, state: DenyState, *, caused: bool) -> None:
        state.last_denied = None


def _plain(text: str) -> str:
    """Padding and full-width letters reach the same mailbox or file, so they do not hide a match."""
    return unicodedata.normalize("NFKC", text).strip()
