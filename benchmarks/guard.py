"""What a guard adds to a call in the caller's thread, against the Agent Governance Toolkit's checks.

The guard is on real Kafka, with a worker. It applies the `default` preset, with the limit and the burst rule set so
that a loop with no pause in it is not stopped. The peer is `PolicyEvaluator.evaluate` with 10 rules, and then
`RogueAgentDetector.record_action` and `assess` for an agent that has made 100 calls.

    python benchmarks/guard.py [CALLS]
"""

import statistics
import sys
import time
from collections.abc import Callable

from agent_os.policies import PolicyDocument, PolicyEvaluator
from agent_sre.anomaly.rogue_detector import RogueAgentDetector
from rig import Rig, kafka
from traffic import TOOLS

from killcord import Guard

POLICY = """
extends: default
rules:
  calls: {kind: limit, max: 100000, per: 2s, then: kill}
  spike: {kind: ewma, then: alert}
"""
BLOCK, BLOCKS_COMPARED = 100, 100


def microseconds(call: Callable[[int], object], first: int) -> float:
    """CPU of this thread alone, for each of a block of calls."""
    began = time.thread_time()
    for number in range(first, first + BLOCK):
        call(number)
    return 1e6 * (time.thread_time() - began) / BLOCK


def peer_microseconds() -> float:
    rules = [
        {"name": f"r{n}", "action": "deny", "condition": {"field": "tool_name", "operator": "eq", "value": f"bad{n}"}}
        for n in range(10)
    ]
    evaluator = PolicyEvaluator([PolicyDocument.model_validate({"rules": rules, "defaults": {"action": "allow"}})])
    detector = RogueAgentDetector()

    def check(number: int) -> None:
        tool = TOOLS[number % len(TOOLS)]
        assert evaluator.evaluate({"tool_name": tool, "item": f"doc-{number}"}).allowed
        detector.record_action("billing", tool, tool)
        detector.assess("billing")

    # Its cost grows with its history. Calls 51 to 150 have a mean history of 100.
    for number in range(50):
        check(number)
    return microseconds(check, 50)


def read_file(item: str) -> str:
    return f"text of {item}"


def main(calls: int) -> None:
    with kafka() as broker, Rig(broker, POLICY) as rig:
        rig.worker()
        rig.wait_until_watched()
        with Guard("billing") as guard:
            guarded, ours, theirs = guard.tool(read_file), [], []
            guarded("the first call waits for the monitor")
            began = time.process_time() - time.thread_time()
            for block in range(calls // BLOCK):
                bare = microseconds(lambda number: read_file(f"doc-{number}"), block * BLOCK)
                ours.append(microseconds(lambda number: guarded(f"doc-{number}"), block * BLOCK) - bare)
                guard.flush()
                if not BLOCKS_COMPARED <= block < calls // BLOCK - BLOCKS_COMPARED:
                    theirs.append(peer_microseconds())
            background = 1e6 * (time.process_time() - time.thread_time() - began) / calls
        rig.assert_nobody_was_killed()
    for name, part in (("at first", slice(BLOCKS_COMPARED)), (f"after {calls:,} calls", slice(-BLOCKS_COMPARED, None))):
        added, peer = statistics.median(ours[part]), statistics.median(theirs[part])
        print(f"{name}: the guard adds {added:.1f} µs, and the peer {peer:.1f} µs; ratio {added / peer:.2f}")
    print(f"the guard's own threads spend {background:.0f} µs more on each call, to send its two events")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
