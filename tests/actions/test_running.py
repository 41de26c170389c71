import asyncio
import threading
from dataclasses import replace

import pytest
from actions import bank
from actions.people import answer, in_background, next_hold, notices, one_database, states

from killcord import Killed, Refused
from killcord.actions import (
    Compensate,
    Found,
    KeyReused,
    NeedsReview,
    PreconditionFailed,
    RolledBack,
    Runner,
    StillRunning,
    action,
)
from killcord.errors import KillcordError
from support.waiting import free_port, until

TO_BOB = {"to": "bob", "amount": 100}


def test_a_clean_run_commits_and_records_each_step_first(runner, ledger):
    seen = []
    spy = replace(
        bank.transfer,
        effect=lambda step, **args: seen.append(ledger.get("k").state) or bank.transfer.effect(step, **args),
        verify=lambda step, **args: seen.append(ledger.get("k").state) or bank.booked(step, **args),
    )
    assert runner.run(spy, TO_BOB, key="k") == {**TO_BOB, "key": ledger.get("k").id}
    assert seen == ["in-flight", "verifying"]
    assert states(ledger) == ["proposed", "approved", "in-flight", "verifying", "verified", "committed"]
    assert bank.control()["balances"] == {"ann": 1900, "bob": 100, "cy": 0}


@pytest.mark.parametrize("declared", [bank.transfer, bank.async_transfer], ids=["sync hooks", "async hooks"])
def test_sync_and_async_callers_run_either_kind_of_hook(runner, declared):
    async def together():
        return await asyncio.gather(*(runner.arun(declared, TO_BOB, key=key) for key in "aab"))

    first, duplicate, other = asyncio.run(together())
    assert first == duplicate != other
    assert runner.run(declared, TO_BOB, key="c")["amount"] == 100
    assert bank.balance() == 300


def test_a_key_returns_its_stored_result_and_refuses_other_arguments(runner):
    first = runner.run(bank.transfer, TO_BOB, key="k")
    assert runner.run(bank.transfer, {"amount": 100, "to": "bob"}, key="k") == first
    for declared, args in [(bank.transfer, {**TO_BOB, "amount": 101}), (bank.pay, TO_BOB)]:
        with pytest.raises(KeyReused):
            runner.run(declared, args, key="k")
    assert len(bank.writes()) == 1


def test_a_duplicate_waits_for_the_first(runner, ledger):
    bank.fail("stall")
    first = in_background(runner.run, bank.transfer, TO_BOB, key="k")
    until(bank.writes)
    second = in_background(runner.run, bank.transfer, TO_BOB, key="k")
    with pytest.raises(StillRunning):
        Runner(runner.guard, ledger, wait=0.05).run(bank.transfer, TO_BOB, key="k")
    assert not second.done()
    bank.control("release")
    assert first.result() == second.result()
    assert bank.balance() == 100


def test_an_approved_transfer_does_nothing_once_the_balance_has_fallen(runner, box, ledger):
    running = in_background(runner.run, bank.approved_transfer, TO_BOB, key="k")
    hold = next_hold(box)
    bank.control("set", {"balances": {"ann": 500, "bob": 0}})
    answer(box, hold)
    with pytest.raises(PreconditionFailed) as failure:
        running.result()
    assert failure.value.record.state == "abandoned"
    assert states(ledger) == ["proposed", "approved", "abandoned"]
    assert bank.writes() == []


def test_a_200_with_the_wrong_effect_is_rolled_back(runner, box):
    bank.fail("tenfold")
    for _ in range(2):
        with pytest.raises(RolledBack, match="wrong effect"):
            runner.run(bank.transfer, TO_BOB, key="k")
    assert [write["method"] for write in bank.writes()] == ["POST", "DELETE"]
    assert bank.control()["balances"] == {"ann": 2000, "bob": 0, "cy": 0}
    assert notices(box) == ["verification-failed"]


def test_a_200_with_no_effect_is_rolled_back_without_paying_anything_back(runner, box):
    bank.fail("ignore")
    with pytest.raises(RolledBack, match="no effect"):
        runner.run(bank.pay, TO_BOB, key="k")
    assert (len(bank.writes()), bank.balance()) == (1, 0)
    assert notices(box) == ["verification-failed"]


@one_database
def test_a_target_that_lags_gets_time_to_settle(runner):
    bank.fail(reads=[None, "ignore"])
    assert runner.run(replace(bank.transfer, settle=60), TO_BOB, key="k")["amount"] == 100


@one_database
@pytest.mark.parametrize("undo_fault", [403, "ignore"])
def test_a_failed_undo_pauses_and_alerts(runner, box, undo_fault):
    bank.fail("tenfold", undo_fault)
    with pytest.raises(NeedsReview, match="the undo"):
        runner.run(bank.transfer, TO_BOB, key="k")
    assert notices(box) == ["verification-failed", "rollback-failed"]


@one_database
def test_compensating_the_intent_does_not_count_as_undoing_a_wrong_effect(runner):
    bank.fail("tenfold")
    with pytest.raises(NeedsReview, match="not the intended one"):
        runner.run(replace(bank.pay, precondition=None), TO_BOB, key="k")


@one_database
def test_what_cannot_be_undone_says_so_and_needs_its_target_retyped(runner, box, ledger):
    running = in_background(runner.run, bank.wire, TO_BOB, key="k")
    hold = next_hold(box)
    assert (hold.reason, hold.target) == ("wire cannot be undone", "bob")
    assert (ledger.get("k").state, ledger.get("k").note) == ("proposed", "it cannot be undone")
    with pytest.raises(KillcordError, match="retyped"):
        answer(box, hold, target="rob")
    bank.fail(503)
    assert bank.writes() == []
    answer(box, hold, target="bob")
    assert running.result()["amount"] == 100
    assert len([finding for finding in box.findings() if finding.response == "hold"]) == 1


@one_database
def test_a_caller_that_will_not_wait_runs_the_same_key_again_once_approved(box, ledger):
    runner = Runner(box.guard("billing"), ledger, hold_wait=0)
    with pytest.raises(Refused):
        runner.run(bank.wire, TO_BOB, key="k")
    answer(box, next_hold(box), target="bob")
    runner.run(bank.wire, TO_BOB, key="k")
    assert bank.balance() == 100


@one_database
@pytest.mark.parametrize("policy", ["rules: {no-bob: {kind: deny, args: {to: bob}}}"])
def test_a_refused_or_killed_attempt_never_reaches_the_target(runner, box, ledger):
    with pytest.raises(Refused):
        runner.run(bank.transfer, TO_BOB, key="refused")
    box.kill("billing", session="s1")
    with runner.guard.session("s2", parent="s1"), pytest.raises(Killed):
        runner.run(bank.transfer, {**TO_BOB, "to": "cy"}, key="killed")
    assert [(it.state, it.session) for it in ledger.latest()] == [("abandoned", "s2"), ("abandoned", None)]
    assert bank.writes() == []


@one_database
@pytest.mark.parametrize("policy", ["rules: {failing: {kind: failures, times: 2}}"])
def test_retries_share_one_key_and_trip_the_breaker(runner, box, ledger):
    bank.fail(503, 500, 503)
    with pytest.raises(Refused):
        runner.run(bank.transfer, TO_BOB, key="k")
    assert [write["key"] for write in bank.writes()] == [ledger.get("k").id] * 2
    assert [finding.rule for finding in box.findings()] == ["failing"]


@pytest.mark.parametrize("faults", [["drop"], [503, 500, "drop"]])
def test_an_answer_that_is_lost_is_not_paid_again(runner, faults):
    bank.fail(*faults)
    assert runner.run(bank.transfer, TO_BOB, key="k")["amount"] == 100
    assert (len(bank.writes()), bank.balance()) == (len(faults), 100)


@one_database
@pytest.mark.parametrize(("faults", "sent"), [([500, 500, 503, None], 3), ([401], 1), ([404], 1)])
def test_the_last_error_is_raised_and_the_key_can_run_again(runner, ledger, faults, sent):
    bank.fail(*faults)
    with pytest.raises(OSError, match=f"HTTP Error {faults[sent - 1]}"):
        runner.run(bank.transfer, TO_BOB, key="k")
    assert (len(bank.writes()), ledger.get("k").state) == (sent, "abandoned")
    runner.run(bank.transfer, TO_BOB, key="k")
    assert bank.balance() == 100


@one_database
def test_an_outage_is_no_reason_for_review(runner, ledger, monkeypatch):
    monkeypatch.setenv("BANK_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(OSError, match="refused"):
        runner.run(replace(bank.transfer, precondition=None), TO_BOB, key="k")
    assert ledger.get("k").state == "abandoned"


def test_what_cannot_be_known_waits_for_a_person(runner, box):
    bank.fail("drop", reads=[None, 500, 500, 500])
    for _ in range(2):
        with pytest.raises(NeedsReview, match="may or may not have happened"):
            runner.run(bank.transfer, TO_BOB, key="k")
    assert len(bank.writes()) == 1
    assert notices(box) == ["action-in-doubt"]


@one_database
def test_a_late_request_that_breaks_the_precondition_is_not_written_off(runner):
    def precondition(step, **_):
        return not bank.control("release" if bank.writes() else "state")["transfers"]

    bank.fail("late")
    assert runner.run(replace(bank.transfer, precondition=precondition), TO_BOB, key="k")["amount"] == 100
    assert bank.balance() == 100


@one_database
def test_a_kill_in_the_verification_of_a_retry_leaves_it_to_recovery(runner, box, ledger):
    def verify(step, **args):
        if bank.balance():
            box.kill("billing")
            runner.guard.check()
        return bank.booked(step, **args)

    bank.fail(503)
    with pytest.raises(Killed):
        runner.run(replace(bank.transfer, verify=verify), TO_BOB, key="k")
    assert [record.state for record in ledger.lapsed()] == ["verifying"]


@one_database
def test_a_cancelled_task_leaves_its_action_to_the_next_caller(box, ledger):
    runner = Runner(box.guard("billing"), ledger, lease=0.1)

    async def cancel_in_flight():
        task = asyncio.create_task(runner.arun(bank.async_transfer, TO_BOB, key="k"))
        await asyncio.to_thread(until, bank.writes)
        task.cancel()
        await asyncio.wait([task])
        bank.control("release")
        assert ledger.get("k").state == "in-flight"
        return await runner.arun(bank.async_transfer, TO_BOB, key="k")

    bank.fail("stall")
    assert asyncio.run(cancel_in_flight())["amount"] == 100
    assert bank.balance() == 100


@one_database
def test_sync_hooks_run_on_the_callers_thread_even_inside_a_loop(runner):
    threads = []

    @action(verify=lambda step: Found.RIGHT, undo=lambda step: None)
    def note(step):
        threads.append(threading.current_thread())
        return {"odd": float("nan"), "set": {1}}

    async def inside_a_loop():
        with pytest.raises(KillcordError, match="await arun"):
            runner.run(bank.async_transfer, TO_BOB, key="a")
        return runner.run(note, {}, key="b")

    assert asyncio.run(inside_a_loop()) == {"odd": "NaN", "set": [1]}
    assert threads == [threading.current_thread()]


@one_database
@pytest.mark.parametrize(
    ("declared", "args", "key", "message"),
    [
        (bank.transfer, {"to": "bob"}, "k", "missing a required argument: 'amount'"),
        (bank.transfer, {"to": "bob", "amount": float("nan")}, "k", "must be JSON"),
        (bank.transfer, {"to": "b" * 900_000, "amount": 1}, "k", "the limit is"),
        (bank.transfer, TO_BOB, "", "idempotency key"),
        (bank.wire, {"to": "", "amount": 1}, "k", "a line to retype"),
        (replace(bank.transfer, undo=lambda step: None), TO_BOB, "k", "its undo is called as"),
        (bank.booked, TO_BOB, "k", "booked is not an action"),
        (replace(bank.transfer, undo=Compensate(bank.take)), TO_BOB, "k", "take: its compute is called as"),
        (replace(bank.transfer, approval=lambda step, **_: "why"), TO_BOB, "k", r"approval is called as \(\*\*args"),
    ],
    ids=range(9),
)
def test_a_mistake_is_refused_before_anything_is_recorded(runner, ledger, declared, args, key, message):
    with pytest.raises(KillcordError, match=message):
        runner.run(declared, args, key=key)
    assert ledger.latest() == bank.writes() == []


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (Compensate, "the same thing again"),
        (lambda: Compensate(bank.reverse), "declared with @action"),
        (lambda: Compensate(args={"amount": -100}), "a function"),
        (lambda: replace(bank.transfer, precondition=False), "its precondition must be a function"),
        (lambda: replace(bank.transfer, retry=5), "retry=Retry"),
    ],
    ids=range(5),
)
def test_a_declaration_that_would_protect_nothing_is_refused(declare, message):
    with pytest.raises(KillcordError, match=message):
        declare()


@one_database
def test_a_verification_that_answers_yes_or_no_is_not_guessed_at(runner):
    with pytest.raises(NeedsReview, match=r"Found\.RIGHT"):
        runner.run(replace(bank.transfer, verify=lambda step, **_: False), TO_BOB, key="k")
    assert len(bank.writes()) == 1
