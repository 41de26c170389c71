"""One client's conversation with a server, whatever carries it."""

import asyncio
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from killcord.adapters.errors import failing_closed, reporting
from killcord.adapters.mcp import messages
from killcord.adapters.mcp.messages import BadMessage, Message, RequestId, field, is_id
from killcord.guard import Guard, GuardedCall, Killed, Refused

MAX_OPEN_CALLS: Final = 1000


@dataclass(frozen=True)
class Caller:
    """Whose calls these are."""

    guard: Guard
    session: str | None = None
    prefix: str = ""
    """Put before each tool's name, for the policy and the alerts. The client and the server never see it."""


class Decision(NamedTuple):
    """Neither forwarded nor answered is a call that was cancelled while it waited."""

    forward: bytes | None = None
    answer: bytes | None = None
    call: RequestId | None = None
    """The tool call that has been let through."""
    malformed: bool = False


class Gate:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._waiting: dict[RequestId, asyncio.Timeout] = {}
        self._running: dict[RequestId, GuardedCall] = {}
        self._tasks: dict[str, GuardedCall] = {}
        """Calls that the server runs in the background, until the client asks for their results."""

    async def from_client(self, raw: bytes) -> Decision:
        """It waits only if the guard does, so other messages keep their order."""
        try:
            batch = messages.read_request(raw)
            for message in batch:
                self._note(message)
        except BadMessage as bad:
            return Decision(answer=bad.answer, malformed=True)
        # In valid JSON these can only be white space. A server that splits lines at them would read other messages.
        forward = raw.replace(b"\r", b" ").replace(b"\n", b" ").strip()
        if batch and messages.is_tool_call(batch[0]):
            return await self._judge(batch[0]["id"], batch[0]["params"], forward)
        return Decision(forward)

    def from_server(self, raw: bytes) -> None:
        """Call it before the client can see the message, so that its next call is judged in the light of this one."""
        for response in messages.read_responses(raw) if self._running else ():
            if call := self._running.pop(response["id"], None):
                with reporting():
                    self._finish(call, response)

    def give_up(self, request: RequestId | None, why: str | None = None) -> None:
        """No answer will come. With a reason the call has failed, and without one it was only interrupted."""
        if request is not None and (call := self._running.pop(request, None)):
            _end(call, why)

    def close(self, why: str | None = None) -> None:
        for request in [*self._waiting]:
            self._cancel(request)
        for calls in (self._running, self._tasks):
            while calls:
                _end(calls.popitem()[1], why)

    def _note(self, message: Message) -> None:
        method, request = message.get("method"), message.get("id")
        if method and isinstance(request, str | int | float) and (request in self._running or request in self._waiting):
            raise BadMessage("that id belongs to a tool call that has not ended")
        if method == "notifications/cancelled" and is_id(cancelled := field(message, "params", "requestId")):
            self._cancel(cancelled)
        task = field(message, "params", "taskId")
        if method == "tasks/result" and is_id(request) and is_id(task) and task in self._tasks:
            self._running[message["id"]] = self._tasks.pop(task)

    def _cancel(self, request: RequestId) -> None:
        if waiting := self._waiting.pop(request, None):
            waiting.reschedule(0)
        self.give_up(request)

    async def _judge(self, request: RequestId, params: Message, forward: bytes) -> Decision:
        caller, tool = self.caller, self.caller.prefix + params["name"]
        try:
            async with asyncio.timeout(None) as waiting:
                with failing_closed(tool):
                    if len(self._waiting) >= MAX_OPEN_CALLS:
                        raise Refused(tool, "proxy", "refuse", f"{MAX_OPEN_CALLS} calls are already waiting")
                    self._waiting[request] = waiting
                    call = await caller.guard.call(tool, params.get("arguments"), session=caller.session).abegin()
        except TimeoutError:
            return Decision()
        except (Refused, Killed) as blocked:
            return Decision(answer=messages.refusal(request, str(blocked)))
        finally:
            wanted = self._waiting.get(request) is waiting and self._waiting.pop(request)
        if not wanted:
            _end(call)
            return Decision()
        _keep(self._running, request, call)
        return Decision(forward, call=request)

    def _finish(self, call: GuardedCall, response: Message) -> None:
        result = response.get("result")
        if isinstance(task := field(result, "task", "taskId"), str) and "content" not in response["result"]:
            _keep(self._tasks, task, call)
            return
        call.result = messages.content_of(result)
        if response.get("error") is not None:
            call.fail(response["error"])
        elif field(result, "isError"):
            call.fail(call.result)
        # A server that asks the user a question has neither failed nor finished.
        call.end(asyncio.CancelledError() if field(result, "resultType") == "input_required" else None)


def _keep(calls: dict[Any, GuardedCall], key: RequestId, call: GuardedCall) -> None:
    if key in calls or len(calls) >= MAX_OPEN_CALLS:
        _end(calls.pop(key if key in calls else next(iter(calls))))
    calls[key] = call


def _end(call: GuardedCall, failure: str | None = None) -> None:
    with reporting():
        call.end(ConnectionError(failure) if failure else asyncio.CancelledError())
