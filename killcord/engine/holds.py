"""Calls that wait for a person."""

from typing import Final

from killcord.engine.state import HeldCall
from killcord.engine.turn import Refusal, Turn
from killcord.records.control import Approval, Hold
from killcord.records.events import Call
from killcord.records.payloads import digest_of

MAX_HOLDS: Final = 100


def call_digest(call: Call) -> str:
    """What a verdict or an approval is bound to."""
    return digest_of(call.session or "", call.tool, call.args)


def hold_or_admit(turn: Turn, call: Call, wanted: Refusal) -> tuple[Refusal | None, Hold | None]:
    """Use up an approval of exactly this call, or hold the call. Returns the refusal, if any, and the hold."""
    holds, digest = turn.agent.holds, call_digest(call)
    target = call.review.target if call.review else None
    expire(turn)
    for held in holds.values():
        if (held.hold.digest, held.hold.target) == (digest, target):
            return (None, holds.pop(held.hold.id).hold) if held.approved else (wanted, held.hold)
    if call.clipped:
        return Refusal(wanted.rule, "refuse", "it needs approval, and is too large to be shown whole"), None
    if len(holds) >= MAX_HOLDS:
        return Refusal(wanted.rule, "refuse", f"{MAX_HOLDS} calls are already waiting for approval", "counts"), None
    hold_id = turn.new_id("h", wanted.rule)
    rule = turn.rulebook.rules.get(wanted.rule)
    evidence = {"args": call.args, "digest": digest, "target": target}
    finding = turn.report(
        wanted.rule, rule.kind if rule else "review", "hold", wanted.reason, evidence, decision=hold_id
    )
    asked = turn.received or turn.now
    hold = Hold(
        id=hold_id,
        ts=asked,
        agent=turn.agent.name,
        session=call.session,
        tool=call.tool,
        digest=digest,
        rule=wanted.rule,
        reason=wanted.reason,
        target=target,
        expires=asked + turn.policy.hold_timeout,
        finding=finding.id,
    )
    holds[hold_id] = HeldCall(hold)
    turn.outputs.append(hold)
    return wanted, hold


def answer(turn: Turn, approval: Approval) -> str | None:
    """Record a person's answer. Returns why it cannot be accepted, if it cannot."""
    expire(turn)
    held = turn.agent.holds.get(approval.hold)
    if held is None or (held.approved and approval.approved):
        return f"no call is waiting under {approval.hold}: it has expired or been answered"
    if held.hold.digest != approval.digest:
        return "the answer is for other arguments than the held call's"
    if approval.approved and held.hold.target not in (None, approval.target):
        return "the target was not retyped exactly"
    if approval.approved:
        held.approved = True
    else:
        del turn.agent.holds[approval.hold]
    verb = "approved" if approval.approved else "denied"
    turn.resolve(held.hold.id, held.hold.rule, f"{approval.by} {verb} the call", held.hold.session)
    return None


def expire(turn: Turn) -> None:
    # By the log's clock where there is one, so that an agent cannot backdate its way to an old approval.
    now = turn.received or turn.now
    for key, held in list(turn.agent.holds.items()):
        if now >= held.hold.expires:
            del turn.agent.holds[key]
            if not held.approved:
                turn.resolve(key, held.hold.rule, "nobody answered in time, so the call was refused", held.hold.session)
