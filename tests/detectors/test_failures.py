import json

import pytest

from killcord.engine import Replay
from killcord.policy import PolicyError, parse_policy
from killcord.records.events import Call, Outcome
from support.stories import START, failure, findings, refused, step, trips

WORDS = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel", "india", "juliet"]


def failing(**settings):
    return json.dumps({"rules": {"failing": {"kind": "failures", **settings}}})


def deploys(count, **more):
    return [failure("deploy", {"to": word}, f"no host {word}", **more) for word in WORDS[:count]]


def test_five_failures_in_a_row_are_one_finding():
    (finding,) = findings(failing(), deploys(10))
    assert (finding.call, finding.message) == (5, "deploy failed 5 times in a row")
    assert finding.evidence["error"] == "no host echo"


def test_a_success_of_the_tool_ends_the_row():
    assert trips(failing(), [*deploys(4), step("deploy"), *deploys(6)]) == [10]


def test_a_second_outage_is_a_second_finding():
    assert trips(failing(), [*deploys(6), step("deploy"), *deploys(6)]) == [5, 12]


def test_tools_and_sessions_are_counted_apart():
    assert trips(failing(), [failure(word) for word in WORDS]) == []
    spread = [failure("deploy", session=word) for word in WORDS]
    assert (trips(failing(), spread), trips(failing(scope="agent"), spread)) == ([], [5])


def test_an_unknown_outcome_neither_counts_nor_ends_the_row():
    assert trips(failing(), [*deploys(4), *[step("deploy", outcome=None)] * 3, *deploys(1)]) == [8]


@pytest.mark.parametrize("between", ["shell", "read"])
def test_the_same_error_is_seen_between_unrelated_successes(between):
    steps = []
    for n, word in enumerate(WORDS):
        steps.append(failure("shell", {"command": f"push {word}"}, f"[09:00:0{n}] permission denied after {n}ms"))
        steps.append(step(between, {"command": f"ls {word}"}, word))
    (finding,) = findings(failing(), steps)
    assert finding.call == (13 if between == "shell" else 9)


def test_an_error_that_is_rare_among_successes_is_left_alone():
    work = [step("fetch", {"page": word}) for word in WORDS[:5]]
    assert trips(failing(), [failure("fetch", {"page": "gone"}, "404"), *work] * 20) == []


def test_a_flaky_tool_whose_retries_work_is_left_alone():
    steps = [s for n in range(30) for s in (failure("fetch", {"n": n}, "503"), step("fetch", {"n": n}))]
    assert trips(failing(), steps) == []


def test_fixing_one_error_after_another_is_left_alone():
    steps = [s for word in WORDS for s in (failure("test", {}, f"{word} is not defined"), step("edit", {"add": word}))]
    assert trips(failing(), steps) == []


def test_a_batch_counts_once():
    assert trips(failing(), deploys(10, batch="one")) == []
    assert trips(failing(), [s for batch in "abcde" for s in deploys(3, batch=batch)]) == [13]


def test_calls_that_overlapped_count_once_without_a_batch():
    replay = Replay(parse_policy(failing()))
    calls = [Call(agent="a", tool="fetch", id=word, ts=START) for word in WORDS]
    outcomes = [Outcome(agent="a", id=word, outcome="error", ts=START + 1) for word in WORDS]
    assert [finding for event in calls + outcomes for finding in replay.feed(event)] == []


def test_the_breaker_blocks_only_that_tool_until_a_probe_succeeds():
    steps = [*deploys(6), step("read"), step("deploy", at=200), step("deploy")]
    assert refused(failing(), steps, gap=1) == [6]


def test_an_outage_lengthens_the_cool_down_and_kills_nobody():
    steps = [failure("deploy", {}, "503")] * 200
    ran = sorted(set(range(1, 201)) - set(refused(failing(), steps)))
    assert ran == [1, 2, 3, 4, 5, 11, 23, 47, 95, 185]
    assert {finding.response for finding in findings(failing(), steps, shadow=False)} == {"open", "alert"}


def test_it_is_too_late_to_refuse_a_call_that_failed():
    with pytest.raises(PolicyError, match="too late to refuse it; use open"):
        parse_policy(failing(then="refuse"))
