from concurrent.futures import ThreadPoolExecutor

import pytest

from killcord.errors import KillcordError
from killcord.log.protocol import Record, Topic
from killcord.log.sqlite import SqliteLog
from killcord.operator import approvals
from killcord.records.events import Review
from killcord.testing import Sandbox
from support.ops import attempt, decision, ok, refusal, rows
from support.waiting import until

POLICY = "rules: {payments: {kind: deny, tools: [pay], then: hold}}"
ARGS = {"to": "ann\u202e\x1b[2J", "amount": 12.0, "lines": [{"id": 2**70, "é": None}], "note": "x" * 5000 + "END"}


def test_an_approval_lets_exactly_that_call_through_once(deploy):
    d = deploy(POLICY)
    guard = d.guard("billing")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(attempt, guard, "pay", ARGS, hold_wait=90)
        (hold,) = until(lambda: rows(d.cli("approve", "--json")))
        assert attempt(guard, "pay", ARGS | {"amount": 13}, hold_wait=0) == "payments"
        assert "add --yes" in refusal(d.cli("approve", hold["id"]))
        shown = ok(d.cli("approve", hold["id"], "--yes", "--reason", "it matches the invoice"))
        assert waiting.result() == "ran"
    assert r'"to": "ann\u202e\u001b[2J"' in shown
    assert "xEND" in shown
    assert attempt(guard, "pay", ARGS, hold_wait=0) == "payments"
    assert "expired or been answered" in refusal(d.cli("approve", hold["id"], "--yes"))
    assert f"{hold['id']}: it matches the invoice" in ok(d.cli("audit", "--act", "approve"))


def test_a_denial_refuses_the_waiting_call(embedded):
    d = embedded(POLICY)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(attempt, d.guard("billing"), "pay", ARGS)
        hold = decision(d, "hold")
        ok(d.cli("deny", hold))
        assert waiting.result() == "payments"
    assert rows(d.cli("approve", "--json")) == []
    assert "denied the call" in ok(d.cli("explain", hold))
    assert "there is no held call" in refusal(d.cli("deny", "h-0"))


def test_a_target_must_be_retyped_even_with_yes(embedded):
    d = embedded("rules: {}")
    guard, options = (
        d.guard("billing"),
        {"review": Review(reason="it cannot be undone", target="orders"), "hold_wait": 0},
    )
    assert attempt(guard, "drop", **options) == "review"
    hold = decision(d, "hold")
    assert "--target" in refusal(d.cli("approve", hold, "--yes"))
    assert "not retyped exactly" in refusal(d.cli("approve", hold, "--target", "order"))
    assert attempt(guard, "drop", **options) == "review"
    ok(d.cli("approve", hold, "--target", "orders"))
    assert attempt(guard, "drop", **options) == "ran"


@pytest.fixture
def held():
    with Sandbox(POLICY) as sandbox:
        attempt(sandbox.guard("billing"), "pay", {"to": "mallory"}, hold_wait=0)
        yield sandbox, approvals.find_hold(sandbox.log, sandbox.trust, decision(sandbox, "hold"))


def test_arguments_that_the_monitor_did_not_sign_are_never_shown(held):
    sandbox, hold = held
    (entry,) = sandbox.log.read(Topic.ALERTS)
    doctored = SqliteLog(":memory:")
    doctored.append([Record(Topic.ALERTS, 0, entry.key, entry.value.replace(b'"mallory"', b'"ann"'))])
    with pytest.raises(KillcordError, match="can only be denied"):
        approvals.held_call(doctored, hold)
    doctored.append([Record(Topic.ALERTS, 0, entry.key, entry.value)])
    assert approvals.held_call(doctored, hold).args == {"to": "mallory"}


def test_an_unused_approval_can_be_taken_back(held):
    sandbox, hold = held
    approvals.approve(sandbox.operator, approvals.held_call(sandbox.log, hold))
    approvals.deny(sandbox.operator, hold)
    assert attempt(sandbox.guard("billing"), "pay", {"to": "mallory"}, hold_wait=0) == "payments"


def test_an_approval_expires_with_its_hold():
    with Sandbox(f"{POLICY}\nhold_timeout: 100ms") as sandbox:
        assert attempt(sandbox.guard("billing"), "pay") == "payments"
        hold = approvals.find_hold(sandbox.log, sandbox.trust, decision(sandbox, "hold"))
        until(lambda: not approvals.waiting_holds(sandbox.log, sandbox.trust))
        with pytest.raises(KillcordError, match="has expired"):
            approvals.approve(sandbox.operator, approvals.held_call(sandbox.log, hold))
