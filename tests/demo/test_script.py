"""The demo's outcome must not depend on when it starts, or on a busy machine."""

import json
from itertools import chain, islice

import pytest

from killcord.demo.agents import CAST, healthy
from killcord.demo.story import EXPECTED
from killcord.engine import Replay
from killcord.policy import load_policy
from killcord.records.wire import parse_event
from support import needs

POLICY = load_policy(str(needs.ROOT / "killcord/demo/policy.yaml"))


def rules_tripped(name, start, lag):
    """In shadow, since a few calls get through before a breaker's order arrives."""
    replay, now, rules = Replay(POLICY, shadow=True), start, []
    for tool, args, pause in islice(chain(CAST[name](), healthy()), 130):
        result = "no match" if tool == "search" else f"done: {args}"
        call = {"agent": name, "ts": now, "tool": tool, "args": args, "outcome": "ok", "result": result}
        rules += [finding.rule for finding in replay.feed(parse_event(json.dumps(call).encode()))]
        now += pause + lag
    return list(dict.fromkeys(rules))


@pytest.mark.parametrize("lag", [0.001, 0.01, 0.03])
@pytest.mark.parametrize("name", CAST)
def test_an_agent_trips_the_same_rules_wherever_its_calls_fall_in_a_bucket(name, lag):
    for fortieth in range(40):
        assert rules_tripped(name, 1772442000 + fortieth / 40, lag) == EXPECTED[name], fortieth
