"""Actions that pass a clean run, or seem to, for a rehearsal to catch out."""

from dataclasses import replace

from actions.bank import balance, booked, transfer

from killcord.actions import ByHand, Compensate, Found

__all__ = ["balance", "transfer"]

forgetful = replace(
    transfer,
    name="forgetful",
    undo=ByHand("ring the bank"),
    verify=lambda step, **args: booked(step, **args) if step.result else Found.NOTHING,
)
trusting = replace(forgetful, name="trusting", verify=lambda step, **_: Found.RIGHT)
short_changed = replace(
    transfer, name="short_changed", undo=Compensate(args=lambda step, to, amount: {"to": to, "amount": 1 - amount})
)
