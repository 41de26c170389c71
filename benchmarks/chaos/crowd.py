"""One agent with many guards and many live sessions, through the kill -9 of its worker."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from chaos.actors import work
from chaos.kafka_rig import KafkaRig
from chaos.oracle import Oracle
from chaos.pulse import Pulse
from killcord import Guard
from killcord.operator import Overview
from killcord.records.control import Kill
from support.waiting import until

AGENT = "crowd"
_OVERDOERS = 10


def policy(sessions: int) -> str:
    """A session may make two calls. Each goes through another guard, so only the monitor can know of a third."""
    return f"""
extends: default
sessions: {{max: {max(25_000, sessions + 1)}}}
rules:
  calls: {{kind: limit, scope: session, max: 2, per: 1h, then: stop}}
  spike: {{kind: ewma, then: alert}}
"""


def crowd(rig: KafkaRig, *, guards: int, sessions: int) -> dict:
    """The rig needs one partition and two workers. The guards go through a gateway."""
    operator, results = rig.operator(), Counter()

    def view():
        return Overview.load(operator.log, rig.setup.trust, AGENT).view(AGENT)

    def call_in(numbers: range, turn: int) -> None:
        for number in numbers:
            guard = replicas[(number + turn) % guards]
            with guard.session(f"session-{number}"):
                results[work(guard)] += 1
            if number % 500 == 0:
                until(guard.flush)
        for guard in replicas:
            until(guard.flush)

    with _guards(rig, guards) as replicas, Pulse(operator.log) as pulse:
        call_in(range(sessions), 0)
        pulse.catch_up()
        rig.crash()
        call_in(range(sessions), 1)
        lease_used = pulse.catch_up()
        overdoers = rig.rng.sample(range(sessions), _OVERDOERS)
        call_in(overdoers, 2)
        pulse.catch_up()
        began = time.monotonic()
        operator.kill(AGENT, reason="the end of the run")
        until(lambda: all(guard.kills for guard in replicas), "every guard to obey")
        obeyed = time.monotonic() - began
        until(lambda: (it := view()).guards >= min(guards, 1000) and it.kills[0].state == "confirmed", "confirmations")
        confirmed = time.monotonic() - began
        live = view().sessions
    with Pulse(operator.log) as pulse:
        pulse.catch_up()
    oracle = Oracle(operator.log, rig.setup, 0)
    problems = oracle.check_log()
    rig.stop_monitors()
    rows = rig.checkpoint(0)
    problems += oracle.check_state(rows)
    stopped = {it.session for it in oracle.decisions if isinstance(it, Kill)}
    if stopped != {f"session-{number}" for number in overdoers}:
        problems.append(f"sessions {overdoers} made a third call, and {stopped} were stopped")
    if set(results) != {"ran"} or live != sessions:
        problems.append(f"the calls got {dict(results)}, and {live} sessions were live")
    return {
        "problems": problems + rig.mishaps,
        "guards": guards,
        "sessions": sessions,
        "seconds of lease used": round(lease_used, 1),
        "seconds until all obeyed a kill": round(obeyed, 1),
        "seconds until all had confirmed it": round(confirmed, 1),
        "checkpoint bytes": sum(map(len, rows.values())),
        "largest row's bytes": max(map(len, rows.values())),
    }


@contextmanager
def _guards(rig: KafkaRig, count: int) -> Iterator[list[Guard]]:
    url, guards = rig.gateway("--max-rate", "20000"), []
    try:
        while len(guards) < count:
            guards.extend([Guard(AGENT, url=url, home=rig.home.path) for _ in range(min(20, count - len(guards)))])
            until(lambda: all(guard.in_touch for guard in guards[-20:]), "the guards to get a lease")
        yield guards
    finally:
        with ThreadPoolExecutor(50) as threads:
            list(threads.map(Guard.close, guards))
