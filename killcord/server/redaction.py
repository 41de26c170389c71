"""Doing for an agent's events what its guard would have: nothing private and nothing too large reaches the log."""

from dataclasses import replace
from typing import Any, TypeVar

from killcord.guard.privacy import Veil
from killcord.guard.snapshot import clip
from killcord.policy import Policy
from killcord.records.events import Call, Event, FoldedCall, Message, Outcome
from killcord.records.payloads import digest_of

_Event = TypeVar("_Event", bound=Event)


def redacted(event: _Event, policy: Policy, key: bytes) -> _Event:
    """
    >>> call = Call(agent="a", tool="login", args={"user": "ann", "pin": 1234})
    >>> redacted(call, Policy(privacy={"args": ["pin"]}), b"key").args  # doctest: +ELLIPSIS
    {'user': 'ann', 'pin': '[hidden ...]'}
    """
    privacy, changes = policy.privacy, dict[str, Any]()
    for name in _payloads_of(event):
        value = getattr(event, name)
        visible = Veil(privacy, key).over(value) if privacy.args or privacy.secrets else value
        changes[name], is_clipped = clip(visible)
        if is_clipped:
            changes["clipped"] = True
        if is_clipped and name == "result":
            changes["result_digest"] = digest_of(visible)
        if name == "args" and visible != value:
            changes["hidden"] = True
    return replace(event, **changes)


def _payloads_of(event: Event) -> tuple[str, ...]:
    kinds = {Call: ("args",), FoldedCall: ("args", "result"), Outcome: ("result",), Message: ("text",)}
    return kinds.get(type(event), ())
