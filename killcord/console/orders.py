"""What the page can order. Each goes the way that the command line's does, signed and onto the audit trail."""

import asyncio
from abc import abstractmethod
from typing import Annotated, Final, Literal

from aiohttp import web
from pydantic import AfterValidator, BaseModel

from killcord.actions import orders as ledger_orders
from killcord.console.board import BOARD, Board
from killcord.errors import KillcordError
from killcord.log.protocol import LogUnavailable
from killcord.operator import adjustments, approvals
from killcord.records.events import AgentName, Id, Line

routes: Final = web.RouteTableDef()


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("say why, for the audit trail")
    return text


Reason = Annotated[Line, AfterValidator(_not_blank)]


class _Order(BaseModel, extra="forbid"):
    @abstractmethod
    def give(self, board: Board) -> str:
        """Returns the id of what it made or changed."""


class _Kill(_Order):
    agent: AgentName
    glob: bool = False
    level: Literal["kill", "quarantine", "stop"] = "kill"
    session: Id | None = None
    reason: Reason

    def give(self, board: Board) -> str:
        return board.operator.kill(**self.model_dump()).id


class _Revive(_Order):
    agent: AgentName
    kill: Id
    reason: Line
    changed: Line

    def give(self, board: Board) -> str:
        return board.operator.revive(**self.model_dump()).id


class _Reset(_Order):
    agent: AgentName
    breaker: Id
    reason: Reason

    def give(self, board: Board) -> str:
        return adjustments.reset(board.operator, **self.model_dump()).id


class _Deny(_Order):
    agent: AgentName
    hold: Id
    reason: Line = ""

    def give(self, board: Board) -> str:
        operator = board.operator
        hold = approvals.find_hold(operator.log, operator.trust, self.hold, agent=self.agent)
        return approvals.deny(operator, hold, reason=self.reason).id


class _Approve(_Deny):
    digest: Id
    """Of the call that the page showed."""
    target: Line | None = None

    def give(self, board: Board) -> str:
        operator = board.operator
        hold = approvals.find_hold(operator.log, operator.trust, self.hold, agent=self.agent)
        if hold.digest != self.digest:
            raise KillcordError("the held call is not the one that was shown, so nothing was approved")
        call = approvals.held_call(operator.log, hold)
        return approvals.approve(operator, call, reason=self.reason, target=self.target).id


class _Resolve(_Order):
    action: Id
    verdict: ledger_orders.Verdict
    reason: Reason

    def give(self, board: Board) -> str:
        ledger = board.ledger.opened()
        return ledger_orders.resolve(ledger, self.action, self.verdict, board.operator, reason=self.reason).id


_ORDERS: Final[dict[str, type[_Order]]] = {
    "kill": _Kill,
    "revive": _Revive,
    "reset": _Reset,
    "deny": _Deny,
    "approve": _Approve,
    "resolve": _Resolve,
}


@routes.post("/api/{order:" + "|".join(_ORDERS) + "}")
async def post_order(request: web.Request) -> web.Response:
    board, order = request.app[BOARD], _ORDERS[request.match_info["order"]].model_validate_json(await request.read())
    try:
        made = await asyncio.get_running_loop().run_in_executor(board.order_threads, order.give, board)
    except LogUnavailable as error:
        advice = " `killcord kill` works without the embedded monitor." if isinstance(order, _Kill) else ""
        raise LogUnavailable(f"the order may not have been written: {error}.{advice}") from None
    return web.json_response({"id": made})
