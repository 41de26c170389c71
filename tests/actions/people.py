"""What a person does and sees in these tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from killcord.operator import Overview
from killcord.records.control import Approval
from support.waiting import until

one_database = pytest.mark.parametrize("address", ["sqlite"], indirect=True)
"""For what does not depend on the ledger's SQL."""


def in_background(function, *args, **kwargs):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


def next_hold(box, agent="billing"):
    return until(lambda: Overview.load(box.log, box.trust, agent).view(agent).holds, "a hold")[-1]


def answer(box, hold, *, approved=True, target=None):
    fields = {"agent": hold.agent, "hold": hold.id, "digest": hold.digest, "approved": approved, "target": target}
    box.operator.send_and_wait(box.operator.order(Approval, **fields))


def notices(box):
    return [finding.rule for finding in box.findings() if finding.kind == "notice"]


def states(ledger, key="k"):
    return [line.state for line in ledger.history(ledger.get(key))]
