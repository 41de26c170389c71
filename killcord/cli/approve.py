"""killcord approve and killcord deny"""

import json
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from killcord.cli.alerts import say_json
from killcord.cli.options import AsJson, Reason, Url
from killcord.cli.terminal import complain, say
from killcord.errors import KillcordError
from killcord.records.times import format_duration

if TYPE_CHECKING:
    from killcord.operator.approvals import HeldCall


def approve(
    hold_id: Annotated[str | None, typer.Argument(metavar="[HOLD]", help="Without it: list the held calls.")] = None,
    reason: Reason = "",
    target: Annotated[str | None, typer.Option(help="The call's target, retyped, if it has one.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. A target must still be given.")] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show a held call, and let it through: with those arguments, once.

    Examples:
      killcord approve
      killcord approve h-9c1f0b7a52e4d683 --reason "checked against the invoice"
    """
    from killcord.operator import Operator, approvals

    if hold_id is None:
        _list(url, as_json=as_json)
        return
    operator = Operator.connect(url)
    with closing(operator.log):
        hold = approvals.find_hold(operator.log, operator.trust, hold_id)
        approvals.check_waiting(hold)
        call = approvals.held_call(operator.log, hold)
        say_json(call.model_dump(mode="json")) if as_json else _show(call)
        if hold.target is not None and target is None:
            _need_a_terminal("retype the target with --target")
            target = typer.prompt("Type the target to approve", err=True)
        elif hold.target is None and not yes:
            _need_a_terminal("add --yes")
            typer.confirm("Approve this call?", abort=True, err=True)
        approvals.approve(operator, call, reason=reason, target=target)
    if not as_json:
        say(f"Approved {hold.id}, for one call.")


def deny(
    hold_id: Annotated[str, typer.Argument(metavar="HOLD", help="As `killcord approve` lists it.")],
    reason: Reason = "",
    url: Url = None,
) -> None:
    """Refuse a held call, or take back an approval that has not been used.

    Example:
      killcord deny h-9c1f0b7a52e4d683 --reason "that is not our supplier"
    """
    from killcord.operator import Operator, approvals

    operator = Operator.connect(url)
    with closing(operator.log):
        hold = approvals.find_hold(operator.log, operator.trust, hold_id)
        approvals.deny(operator, hold, reason=reason)
    say(f"Denied {hold.id}: the call of {hold.agent} to {hold.tool}.")


def _list(url: str | None, *, as_json: bool) -> None:
    from killcord.cli.reach import reach_deployment
    from killcord.operator import approvals

    with reach_deployment(url) as (log, trust):
        holds = approvals.waiting_holds(log, trust)
    for hold in holds:
        if as_json:
            say_json(hold.model_dump(mode="json", exclude={"link"}))
        else:
            say(f"{hold.id}  {hold.agent}  {hold.tool}  {_left(hold.expires)} left  {hold.reason}")
    if not (holds or as_json):
        complain("no call is waiting")


def _show(call: "HeldCall") -> None:
    hold = call.hold
    facts = {"Agent": hold.agent, "Session": hold.session, "Held by": f"{hold.rule}: {hold.reason}", "Tool": hold.tool}
    for label, value in facts.items():
        if value:
            say(f"{label:8} {value}")
    # All of it, however long: an approval covers what is not shown, too.
    for line in json.dumps(call.args, indent=2, ensure_ascii=False).split("\n"):
        say(f"{'':8} {line}")
    if hold.target is not None:
        say(f"{'Target':8} {hold.target}")
    say(f"{'Expires':8} in {_left(hold.expires)}")


def _left(expires: float) -> str:
    return format_duration(max(0, expires - time.time()))


def _need_a_terminal(otherwise: str) -> None:
    if not sys.stdin.isatty():
        raise KillcordError(f"nothing was approved; run this in a terminal, or {otherwise}")
