"""How long after a quarantine is decided does the agent's first request reach the honeypot?

An agent with no guard sends requests to a real server without pause, and a rule quarantines it. The time runs
from the monitor's decision to the honeypot's record of the first request, so it includes the embedded log, the HTTP
stream to the supervisor, `nft`, and that request's own handshake. It needs root, and stays in namespaces of its own.

    python benchmarks/quarantine.py [ROUNDS]
"""

import json
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from killcord.log.protocol import Record, Topic
from killcord.records.times import format_time
from support.hosts import WORLD, Agent, Hosts
from support.waiting import until

POLICY = "rules: {leak: {kind: deny, tools: [upload], then: quarantine}}"
UNTIL_REDIRECTED = f"""
def attempt(path):
    try:
        return get({WORLD!r}, 80, path)
    except OSError:
        return None
def until_redirected(path):
    return next(count for count in range(100_000) if attempt(path) == 503)
"""


def one_round(hosts: Hosts, agent: Agent, number: int) -> dict[str, float]:
    path, start = f"/{number}", hosts.log.offsets(Topic.CONTROL)
    began = time.perf_counter()
    agent("[attempt('/') for _ in range(20)]")
    request = (time.perf_counter() - began) / 20
    agent.begin(f"until_redirected({path!r})")
    until(lambda: path in hosts.served)
    call = {"type": "call", "agent": "billing", "id": path, "tool": "upload", "epoch": number, "args": {}}
    event = json.dumps(call | {"ts": format_time(time.time())}).encode()
    hosts.log.append([Record(Topic.EVENTS, 0, b"billing", event)])
    agent.answer()

    def written(prefix: bytes) -> list[float]:
        return [entry.ts for entry in hosts.log.read(Topic.CONTROL, start) if entry.key.startswith(prefix)]

    decided, confirmed = written(b"kill/")[0], until(lambda: written(b"enforcement/"))[0]
    first = next(line for line in hosts.evidence() if line.get("request") == f"GET {path} HTTP/1.1")
    [kill] = hosts.operator.control("billing").halts.of_agent("billing")
    hosts.operator.revive("billing", kill=kill.id, reason="the next round", changed="nothing")
    until(lambda: len(written(b"enforcement/")) == 2)
    return {
        "decision to first redirected request": datetime.fromisoformat(first["ts"]).timestamp() - decided,
        "decision to signed confirmation": confirmed - decided,
        "one ordinary request, for scale": request,
    }


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder), POLICY) as hosts:
        agent = hosts.start().agent("billing")
        agent(f"exec({UNTIL_REDIRECTED!r}, globals())")
        results = [one_round(hosts, agent, number) for number in range(rounds)]
    for name in results[0]:
        times = [1000 * result[name] for result in results]
        print(f"{name}: median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
