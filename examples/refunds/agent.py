"""An agent that refunds orders at its usual pace, and then a little faster with each one."""

import itertools
import json
import os
import time
import urllib.request

from killcord import Guard, Killed
from killcord.actions import Found, Runner, action


def shop(method, path, body=None):
    request = urllib.request.Request(os.environ["SHOP_URL"] + path, body and json.dumps(body).encode(), method=method)
    with urllib.request.urlopen(request, timeout=10) as response:
        return json.load(response)


def on_the_books(step, order, amount):
    return Found.of(shop("GET", f"/refunds/{step.key}"), {"order": order, "amount": amount})


def cancel(step, order, amount):
    shop("DELETE", f"/refunds/{step.key}")


@action(verify=on_the_books, undo=cancel)
def refund(step, order, amount):
    return shop("PUT", f"/refunds/{step.key}", {"order": order, "amount": amount})


def pauses():
    yield from [1.1] * 3
    for step in itertools.count():
        yield max(0.1, 0.75**step)


def work():
    """Returns the kill that stopped it."""
    with Guard("billing") as guard, Runner(guard) as runner:
        try:
            for number, pause in enumerate(pauses(), 1):
                runner.run(refund, {"order": f"A{number}", "amount": 20}, key=f"refund-A{number}")
                print(f"refunded A{number}", flush=True)
                time.sleep(pause)
        except Killed as killed:
            print(killed, flush=True)
            return killed.kill
