"""Short traces written in a test, and the findings that a policy makes of them."""

from killcord.engine import Replay
from killcord.policy import parse_policy
from killcord.records.events import FoldedCall, Message

START = 1_772_442_000


def step(tool, args=None, result="", **more):
    """A call that succeeded, unless `outcome` says otherwise. `at` is its time in seconds since the story began."""
    return {"tool": tool, "args": {} if args is None else args, "result": result, "outcome": "ok", **more}


def failure(tool, args=None, result="", **more):
    return step(tool, args, result, outcome="error", **more)


def says(text, role="user", **more):
    return {"role": role, "text": text, **more}


def events(steps, gap=10):
    """A step without a time comes `gap` seconds after the one before."""
    at = -gap
    for fields in steps:
        fields = {"agent": "a", **fields}
        at = fields.pop("at", at + gap)
        yield Message(ts=START + at, **fields) if "role" in fields else FoldedCall(type=None, ts=START + at, **fields)


def findings(policy, steps, *, gap=10, shadow=True):
    replay = Replay(parse_policy(policy), shadow=shadow)
    return [finding for event in events(steps, gap) for finding in replay.feed(event)]


def trips(policy, steps, **options):
    """The number of each call that drew a finding."""
    return [finding.call for finding in findings(policy, steps, **options)]


def refused(policy, steps, *, gap=10):
    """The number of each call that does not run when the policy is enforced."""
    replay, numbers = Replay(parse_policy(policy)), []
    for event in events(steps, gap):
        replay.feed(event)
        agent = replay.agents["a"]
        if agent.refused > len(numbers):
            numbers.append(agent.calls)
    return numbers
