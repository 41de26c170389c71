"""A checkpoint that is read bit by bit holds one moment, whatever is judged meanwhile."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from killcord.log.protocol import Entry
from killcord.monitor import Monitor, MonitorSetup
from killcord.policy import load_policy
from killcord.records.signing import Signer, Trust

NOW = 1_772_442_000.0
SIGNER = Signer.generate("monitor")
SETUP = MonitorSetup(
    Trust(deployment="d", keys=(SIGNER.public_key("monitor", "monitor"),)), SIGNER, b"identity", load_policy("default")
)
CALLS = st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from("xy")), max_size=20)


def judge(monitor, calls):
    for agent, session in calls:
        offset = monitor.next_offset or 0
        event = json.dumps({"agent": agent, "session": session, "tool": "search", "args": {}}).encode()
        monitor.handle([Entry(0, offset, NOW + offset, agent.encode(), event)], NOW)


@settings(deadline=None, max_examples=50)
@given(before=CALLS, meanwhile=CALLS)
def test_events_between_the_rows_belong_to_the_next_checkpoint(before, meanwhile):
    busy, still = (Monitor(partition=0, partitions=1, setup=SETUP, rows={}) for _ in range(2))
    judge(busy, before)
    judge(still, before)
    snapshot, rows = busy.snapshot(), []
    for call in meanwhile:
        judge(busy, [call])
        rows.append(next(snapshot, None))
    assert dict(filter(None, [*rows, *snapshot])) == still.checkpoint()

    judge(still, meanwhile)
    assert busy.checkpoint() == still.checkpoint()
    assert set(busy.tick(None)) == set(still.tick(None))
