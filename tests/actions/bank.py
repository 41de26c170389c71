"""A user's actions on the test bank, which is at BANK_URL."""

import asyncio
import json
import os
import urllib.request
from dataclasses import replace

from killcord.actions import ByHand, CannotMerge, Compensate, Found, Irreversible, Retry, action, update

AT_ONCE = Retry(delay=0)
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def request(method, path, body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    data = None if body is None else json.dumps(body).encode()
    with _OPENER.open(urllib.request.Request(f"{os.environ['BANK_URL']}/{path}", data, headers, method=method)) as it:
        return json.load(it), it.headers["ETag"]


def get(path):
    return request("GET", path)[0]


def control(what="state", body=None):
    return request("POST", f"control/{what}", body)[0]


def fail(*writes, reads=()):
    control("set", {"faults": {"write": writes, "read": reads}})


def balance(to="bob", amount=None):
    return control()["balances"][to]


def writes():
    return control()["writes"]


def cards():
    return control()["stock"]["cards"]


def booked(step, to, amount):
    step.result = found = get(f"transfers/{step.key}")
    return Found.of(found and found["amount"], amount)


def reverse(step, to, amount):
    request("DELETE", f"transfers/{step.key}", idempotency_key=step.undo_key)


@action(verify=booked, undo=reverse, precondition=lambda step, **_: get("balances")["ann"] > 1000, retry=AT_ONCE)
def transfer(step, to, amount):
    return request("POST", "transfers", {"to": to, "amount": amount}, idempotency_key=step.key)[0]


def _in_a_thread(hook):
    async def awaited(step, to, amount):
        return await asyncio.to_thread(hook, step, to=to, amount=amount)

    return awaited


async_transfer = replace(
    transfer, name="async_transfer", **{role: _in_a_thread(hook) for role, hook in transfer.hooks.items()}
)
approved_transfer = replace(transfer, name="approved_transfer", approval="it moves money")
wire = replace(transfer, name="wire", undo=Irreversible(target="to"))
cheque = replace(transfer, name="cheque", undo=ByHand("ring the bank and stop the cheque"))
pay = replace(transfer, name="pay", undo=Compensate(args=lambda step, to, amount: {"to": to, "amount": -amount}))


def read_stock(step, count):
    return request("GET", "stock")


def write_stock(step, count):
    return request("PUT", "stock", step.draft, if_match=step.etag, idempotency_key=step.key)[1]


@update(
    read=read_stock,
    write=write_stock,
    precondition=lambda step, count: step.value["cards"] >= count,
    undo=Compensate(args=lambda step, count: {"count": -count}),
    retry=AT_ONCE,
)
def take(step, count):
    if step.value.get("frozen"):
        raise CannotMerge("the stock is frozen")
    return {**step.value, "cards": step.value["cards"] - count}


tracked_take = replace(take, name="tracked_take", verify=lambda step, count: Found.of(get(f"applied/{step.key}"), True))

ALL = [transfer, async_transfer, approved_transfer, wire, cheque, pay, take, tracked_take]
