import json

import pytest

from killcord.policy import PolicyError, parse_policy
from support.stories import findings, refused, step, trips


def spawn(**settings):
    return json.dumps({"rules": {"sub-agents": {"kind": "spawn", **settings}}})


def line(length):
    return [step("work", session=f"s{n + 1}", parent=f"s{n}") for n in range(length)]


def workers(count):
    return [step("work", session=f"w{n}", parent="main") for n in range(count)]


def test_the_first_sub_agent_past_the_depth_is_stopped_with_its_descendants():
    (finding,) = findings(spawn(depth=3), line(8), shadow=False)
    assert (finding.session, finding.response) == ("s4", "stop")
    assert finding.message == "a sub-agent is 4 deep, and the limit is 3"
    assert refused(spawn(depth=3), line(8) + line(3)) == [4, 5, 6, 7, 8]


def test_depth_zero_allows_no_sub_agent():
    assert refused(spawn(depth=0), [step("work", session="main"), *workers(1)]) == [2]


def test_those_past_the_count_are_stopped_and_the_rest_carry_on():
    assert refused(spawn(count=3), workers(5) * 2 + [step("work", session="main")]) == [4, 5, 9, 10]


def test_a_flood_is_one_alert():
    (finding,) = findings(spawn(count=3, then="alert"), workers(30))
    assert (finding.call, finding.message) == (4, "4 sub-agents in 10 min, and the limit is 3")


def test_one_deep_sub_agent_is_one_alert_however_its_siblings_behave():
    deep = line(2)[-1]
    assert trips(spawn(depth=1, then="alert"), line(2) + [s for worker in workers(9) for s in (worker, deep)]) == [2]


def test_idle_sub_agents_give_up_their_places():
    assert trips(spawn(count=3, per="30s"), workers(100), gap=10) == []
    assert trips(spawn(count=3, per="31s"), workers(4), gap=10) == [4]


def test_sessions_without_a_parent_are_not_counted():
    assert trips(spawn(count=1), [step("work", session=f"s{n}") for n in range(20)]) == []


def test_a_breaker_blocks_only_the_offending_session():
    assert refused(spawn(count=1, then="open"), workers(2) * 2, gap=1) == [2, 4]


def test_it_cannot_be_per_session():
    with pytest.raises(PolicyError, match="leave out scope"):
        parse_policy(spawn(scope="session"))
